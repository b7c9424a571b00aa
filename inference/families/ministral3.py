"""Ministral 3: Mistral whose queries grow with their position, beyond the context that it was first trained on."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec
from . import llama, mistral
from .family import Family, UnsupportedModel

MODEL_TYPES = ("ministral3",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=_attention)


def _attention(model: Any, layer: int) -> AttentionSpec:
    parameters = model.config.rope_parameters
    beta, period = parameters.get("llama_4_scaling_beta"), parameters.get("original_max_position_embeddings")
    if beta is None or not isinstance(period, int) or period < 1:
        raise UnsupportedModel(
            f"rope_parameters needs a llama_4_scaling_beta and a positive original_max_position_embeddings, "
            f"not {beta!r} and {period!r}"
        )
    return replace(mistral.attention(model, layer), query_growth=(float(beta), period))
