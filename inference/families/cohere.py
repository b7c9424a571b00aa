"""Cohere's Command R: a parallel residual, RoPE on neighbouring channels, and scaled logits."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, LogitsSpec
from . import llama, phi, rope
from .family import Family

MODEL_TYPES = ("cohere",)


def describe(model: Any) -> Family:
    ropes = (replace(rope.from_module(model.rotary_emb, model.config), interleaved=True),)
    logits = LogitsSpec(float(model.config.logit_scale))
    return llama.describe(model, norm=phi.norm, attention=_attention, block=llama.parallel, ropes=ropes, logits=logits)


def _attention(model: Any, layer: int) -> AttentionSpec:
    norm = llama.qk_norm(model, layer, phi.norm, scope="own_gain") if model.config.use_qk_norm else None
    return replace(llama.attention(model, layer), qk_norm=norm)
