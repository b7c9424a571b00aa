"""SmolLM3: Llama with no RoPE in some layers, and a sliding window in others."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec
from . import llama, qwen2
from .family import Family

MODEL_TYPES = ("smollm3",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=_attention)


def _attention(model: Any, layer: int) -> AttentionSpec:
    rope = 0 if model.config.no_rope_layers[layer] else None
    return replace(qwen2.attention(model, layer), rope=rope)
