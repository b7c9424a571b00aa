"""Gemma: Llama with zero-centred norms, and a scale inside the embedding module."""

from dataclasses import replace
from typing import Any

from ..spec import NormSpec
from . import llama
from .family import Family, UnsupportedModel

MODEL_TYPES = ("gemma",)


def describe(model: Any) -> Family:
    require_causal(model.config)
    return llama.describe(model, norm=norm, embedding_scale=embedding_scale(model))


def require_causal(config: Any) -> None:
    if getattr(config, "use_bidirectional_attention", None):
        # In transformers its effect depends on the attention implementation and on whether the batch is padded.
        raise UnsupportedModel(f"use_bidirectional_attention=True is not supported for {config.model_type}")


def embedding_scale(model: Any, name: str = "embed_tokens") -> float:
    table = getattr(model, name)
    if not hasattr(table, "embed_scale") or table.embed_scale.is_meta:
        raise UnsupportedModel(f"{name} has no embed_scale value, so this is not a stock, loaded Gemma")
    # The stock module rounds the scale to the weights' dtype: in bf16, sqrt(3072) is 55.5.
    return float(table.embed_scale.to(table.weight.dtype))


def norm(model: Any, path: str) -> NormSpec:
    return replace(llama.norm(model, path), zero_centered=True)
