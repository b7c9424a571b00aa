"""Granite: Llama with a factor on the embeddings, the scores, each sublayer's result and the logits."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, Layer, LogitsSpec
from . import llama
from .family import Family, UnsupportedModel

MODEL_TYPES = ("granite",)


def describe(model: Any) -> Family:
    return with_multipliers(model, attention=attention)


def attention(model: Any, layer: int) -> AttentionSpec:
    return replace(llama.attention(model, layer), scale=float(model.config.attention_multiplier))


def with_multipliers(model: Any, **parts: Any) -> Family:
    config = model.config
    if not config.logits_scaling:
        raise UnsupportedModel("logits_scaling=0 divides the logits by zero")

    def block(*ops_and_norm: Any) -> Layer:
        return tuple(
            replace(sublayer, scale=float(config.residual_multiplier)) for sublayer in llama.serial(*ops_and_norm)
        )

    return llama.describe(
        model,
        block=block,
        embedding_scale=float(config.embedding_multiplier),
        scales_embeddings=True,
        logits=LogitsSpec(1 / config.logits_scaling),
        **parts,
    )
