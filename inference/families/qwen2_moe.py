"""Qwen2-MoE: Qwen2 with a mixture of experts in chosen layers, beside a shared expert with a gate of its own."""

from dataclasses import replace
from typing import Any

from ..spec import MlpSpec, MoeSpec
from . import llama, qwen2, qwen3_moe
from .family import Family, UnsupportedModel, linear

MODEL_TYPES = ("qwen2_moe",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=qwen2.attention, mlp=mlp, output="MoeModelOutputWithPast")


def mlp(model: Any, layer: int) -> MlpSpec | MoeSpec:
    spec = qwen3_moe.mlp(model, layer)
    return spec if isinstance(spec, MlpSpec) else with_shared_expert(model.config, layer, spec)


def with_shared_expert(config: Any, layer: int, routed: MoeSpec) -> MoeSpec:
    if (width := config.shared_expert_intermediate_size) < 1:
        raise UnsupportedModel(f"shared_expert_intermediate_size={width} is not supported for {config.model_type}")
    path = f"layers.{layer}.mlp.shared_expert"
    up, down = linear(f"{path}.gate_proj", f"{path}.up_proj"), linear(f"{path}.down_proj")
    shared = replace(routed.expert, up=up, down=down, intermediate_size=width)
    return replace(routed, router=linear(*routed.router.paths, f"{path}_gate"), shared=shared)
