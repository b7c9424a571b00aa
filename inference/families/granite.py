"""Granite: Llama with a factor on the embeddings, the scores, each sublayer's result and the logits."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, Layer, LogitsSpec
from . import llama
from .family import Family, UnsupportedModel

MODEL_TYPES = ("granite",)


def describe(model: Any) -> Family:
    config = model.config
    if not config.logits_scaling:
        raise UnsupportedModel("logits_scaling=0 divides the logits by zero")

    def attention(model: Any, layer: int) -> AttentionSpec:
        return replace(llama.attention(model, layer), scale=float(config.attention_multiplier))

    def block(*parts: Any) -> Layer:
        return tuple(replace(sublayer, scale=float(config.residual_multiplier)) for sublayer in llama.serial(*parts))

    return llama.describe(
        model,
        attention=attention,
        block=block,
        embedding_scale=float(config.embedding_multiplier),
        scales_embeddings=True,
        logits=LogitsSpec(1 / config.logits_scaling),
    )
