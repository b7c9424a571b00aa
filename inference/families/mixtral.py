"""Mixtral: Mistral with a mixture of experts for its MLP."""

from typing import Any

from ..config import Activation
from ..spec import MlpSpec, MoeSpec, Ref
from . import llama, mistral
from .family import Family, activation, linear

MODEL_TYPES = ("mixtral",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=mistral.attention, mlp=_moe, output="MoeModelOutputWithPast")


def expert(path: str, width: int, act: Activation, gated: bool = True) -> MlpSpec:
    """Describe one of the experts whose matrices the module at `path` holds, stacked in two parameters."""
    names = "gate_up_proj" if gated else "up_proj", "down_proj"
    up, down = (Ref((path,), parameter=name, bias=False) for name in names)
    return MlpSpec(up, down, width, act, gated)


def moe(config: Any, layer: int, experts: int, width: int, normalize: bool) -> MoeSpec:
    path = f"layers.{layer}.mlp"
    one = expert(f"{path}.experts", width, activation(config, "hidden_act"))
    return MoeSpec(linear(f"{path}.gate"), one, experts, config.num_experts_per_tok, bool(normalize))


def _moe(model: Any, layer: int) -> MoeSpec:
    return moe(model.config, layer, model.config.num_local_experts, model.config.intermediate_size, normalize=True)
