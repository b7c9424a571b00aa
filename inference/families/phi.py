"""Phi-1 and Phi-2: one LayerNorm feeds both the attention and the MLP, and RoPE is on part of each head."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, MlpSpec, NormSpec
from . import llama
from .family import Family, linear

MODEL_TYPES = ("phi",)


def describe(model: Any) -> Family:
    return llama.describe(
        model, norm=norm, attention=_attention, mlp=_mlp, block=llama.parallel, final_norm="final_layernorm"
    )


def norm(model: Any, path: str) -> NormSpec:
    return NormSpec(path, "layer_norm", model.config.layer_norm_eps)


def _attention(model: Any, layer: int) -> AttentionSpec:
    qk_norm = llama.qk_norm(model, layer, norm, "layernorm") if model.config.qk_layernorm else None
    return replace(llama.attention(model, layer), out=linear(f"layers.{layer}.self_attn.dense"), qk_norm=qk_norm)


def _mlp(model: Any, layer: int) -> MlpSpec:
    up, down = (linear(f"layers.{layer}.mlp.{name}") for name in ("fc1", "fc2"))
    return replace(llama.mlp(model, layer), up=up, down=down, gated=False)
