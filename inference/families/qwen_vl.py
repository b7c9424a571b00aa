"""The text models of Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 with multi-axis RoPE."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec
from . import llama, qwen2
from .family import Family

MODEL_TYPES = ("qwen2_5_vl_text", "qwen3_vl_text")


def describe(model: Any) -> Family:
    if model.config.model_type == "qwen2_5_vl_text":
        return qwen2.describe(model)
    return llama.describe(model, attention=_normed_attention, takes_deepstack=True)


def _normed_attention(model: Any, layer: int) -> AttentionSpec:
    return replace(llama.attention(model, layer), qk_norm=llama.qk_norm(model, layer))
