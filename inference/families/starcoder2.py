"""StarCoder2: Mistral with LayerNorm and no gate."""

from dataclasses import replace
from typing import Any

from ..spec import MlpSpec, NormSpec
from . import llama, mistral
from .family import Family, linear

MODEL_TYPES = ("starcoder2",)


def describe(model: Any) -> Family:
    return llama.describe(model, norm=_norm, attention=mistral.attention, mlp=_mlp)


def _norm(model: Any, path: str) -> NormSpec:
    return NormSpec(path, "layer_norm", model.config.norm_epsilon)


def _mlp(model: Any, layer: int) -> MlpSpec:
    up, down = (linear(f"layers.{layer}.mlp.{name}") for name in ("c_fc", "c_proj"))
    return replace(llama.mlp(model, layer), up=up, down=down, gated=False)
