"""Gemma 2: Gemma with a norm on each sublayer's result, sliding layers, and soft caps on scores and logits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..spec import AttentionSpec, Layer, LogitsSpec, MlpSpec, MoeSpec, NormSpec, Sublayer
from . import gemma, llama, qwen2
from .family import Family, positive

MODEL_TYPES = ("gemma2",)


def describe(model: Any) -> Family:
    gemma.require_causal(model.config)
    return with_attention(model, _attention)


def with_attention(model: Any, attention: Callable[[Any, int], AttentionSpec], **parts: Any) -> Family:
    return llama.describe(
        model,
        norm=gemma.norm,
        attention=attention,
        mlp=partial(llama.mlp, act="hidden_activation"),
        block=block,
        embedding_scale=gemma.embedding_scale(model),
        logits=LogitsSpec(soft_cap=positive(model.config, "final_logit_softcapping")),
        **parts,
    )


def _attention(model: Any, layer: int) -> AttentionSpec:
    config = model.config
    # Where transformers lets Gemma 2 use SDPA, it drops the cap.
    cap = 0.0 if config._attn_implementation == "sdpa" else positive(config, "attn_logit_softcapping")
    return replace(qwen2.attention(model, layer), scale=config.query_pre_attn_scalar**-0.5, soft_cap=cap)


def block(attention: AttentionSpec, mlp: MlpSpec | MoeSpec, norm: Callable[[str], NormSpec]) -> Layer:
    return (
        Sublayer(attention, norm("input_layernorm"), out_norm=norm("post_attention_layernorm")),
        Sublayer(mlp, norm("pre_feedforward_layernorm"), out_norm=norm("post_feedforward_layernorm")),
    )
