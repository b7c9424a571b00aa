"""Qwen2: Llama with a sliding window in chosen layers."""

from typing import Any

from ..spec import AttentionSpec
from . import llama, mistral
from .family import Family, UnsupportedModel

MODEL_TYPES = ("qwen2",)
_LAYER_TYPES = {"full_attention": llama.attention, "sliding_attention": mistral.sliding_attention}


def describe(model: Any) -> Family:
    return llama.describe(model, attention=attention)


def attention(model: Any, layer: int) -> AttentionSpec:
    if (kind := model.config.layer_types[layer]) not in _LAYER_TYPES:
        raise UnsupportedModel(f"layer_types has {kind!r}; only {sorted(_LAYER_TYPES)} are supported")
    return _LAYER_TYPES[kind](model, layer)
