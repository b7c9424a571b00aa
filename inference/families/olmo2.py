"""OLMo 2: each sublayer's norm is on its output. One norm spans all the query heads, and another all the key heads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, Layer, MlpSpec, NormSpec, Sublayer
from . import llama
from .family import Family

MODEL_TYPES = ("olmo2",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=attention, block=block)


def attention(model: Any, layer: int) -> AttentionSpec:
    return replace(llama.attention(model, layer), qk_norm=llama.qk_norm(model, layer, scope="all_heads"))


def block(attention: AttentionSpec, mlp: MlpSpec, norm: Callable[[str], NormSpec]) -> Layer:
    return (
        Sublayer(attention, out_norm=norm("post_attention_layernorm")),
        Sublayer(mlp, out_norm=norm("post_feedforward_layernorm")),
    )
