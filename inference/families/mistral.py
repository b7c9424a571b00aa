"""Mistral: Llama with a sliding window in every layer."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec
from . import llama
from .family import Family, window

MODEL_TYPES = ("mistral",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=attention)


def attention(model: Any, layer: int) -> AttentionSpec:
    return llama.attention(model, layer) if model.config.sliding_window is None else sliding_attention(model, layer)


def sliding_attention(model: Any, layer: int) -> AttentionSpec:
    return replace(llama.attention(model, layer), window=window(model.config, "sliding_window"))
