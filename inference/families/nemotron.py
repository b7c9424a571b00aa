"""Nemotron: Llama with LayerNorm1P, RoPE on part of each head, and no gate."""

from dataclasses import replace
from typing import Any

from ..spec import MlpSpec, NormSpec
from . import llama
from .family import Family, linear

MODEL_TYPES = ("nemotron",)


def describe(model: Any) -> Family:
    return llama.describe(model, norm=_norm, mlp=_mlp, depth=len(model.layers))


def _norm(model: Any, path: str) -> NormSpec:
    return NormSpec(path, "layer_norm", model.config.norm_eps, zero_centered=True)


def _mlp(model: Any, layer: int) -> MlpSpec:
    return replace(llama.mlp(model, layer), up=linear(f"layers.{layer}.mlp.up_proj"), gated=False)
