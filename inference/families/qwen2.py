"""Qwen2: Llama with a sliding window in chosen layers."""

from typing import Any

from ..spec import AttentionSpec
from . import llama, mistral
from .family import Family, is_sliding

MODEL_TYPES = ("qwen2",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=attention)


def attention(model: Any, layer: int) -> AttentionSpec:
    sliding = is_sliding(model.config.layer_types[layer])
    return mistral.sliding_attention(model, layer) if sliding else llama.attention(model, layer)
