"""EXAONE 4: OLMo 2's block and Qwen3's attention. If there is a window, only the sliding layers have RoPE."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec
from . import llama, olmo2, qwen2
from .family import Family

MODEL_TYPES = ("exaone4",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=_attention, block=olmo2.block, depth=len(model.layers))


def _attention(model: Any, layer: int) -> AttentionSpec:
    spec = qwen2.attention(model, layer)
    rope = 0 if spec.window or model.config.sliding_window is None else None
    return replace(spec, qk_norm=llama.qk_norm(model, layer), rope=rope)
