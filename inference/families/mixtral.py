"""Mixtral: Mistral with a mixture of experts for its MLP."""

from typing import Any

from ..spec import MlpSpec, MoeSpec, Ref
from . import llama, mistral
from .family import Family, activation, linear

MODEL_TYPES = ("mixtral",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=mistral.attention, mlp=_moe, output="MoeModelOutputWithPast")


def moe(config: Any, layer: int, experts: int, width: int, normalize: bool) -> MoeSpec:
    path = f"layers.{layer}.mlp"
    up, down = (Ref((f"{path}.experts",), parameter=name, bias=False) for name in ("gate_up_proj", "down_proj"))
    expert = MlpSpec(up, down, width, activation(config, "hidden_act"), gated=True)
    return MoeSpec(linear(f"{path}.gate"), expert, experts, config.num_experts_per_tok, bool(normalize))


def _moe(model: Any, layer: int) -> MoeSpec:
    return moe(model.config, layer, model.config.num_local_experts, model.config.intermediate_size, normalize=True)
