"""Phi-3: Mistral with one fused QKV module, and one fused gate and up projection."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, MlpSpec
from . import llama, mistral
from .family import Family, linear

MODEL_TYPES = ("phi3",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=_attention, mlp=_mlp)


def _attention(model: Any, layer: int) -> AttentionSpec:
    return replace(mistral.attention(model, layer), qkv=linear(f"layers.{layer}.self_attn.qkv_proj"))


def _mlp(model: Any, layer: int) -> MlpSpec:
    return replace(llama.mlp(model, layer), up=linear(f"layers.{layer}.mlp.gate_up_proj"))
