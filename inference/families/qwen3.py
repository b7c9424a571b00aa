"""Qwen3: Qwen2 with an RMSNorm on each query and key head."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec
from . import llama, qwen2
from .family import Family

MODEL_TYPES = ("qwen3",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=_attention)


def _attention(model: Any, layer: int) -> AttentionSpec:
    return replace(qwen2.attention(model, layer), qk_norm=llama.qk_norm(model, layer))
