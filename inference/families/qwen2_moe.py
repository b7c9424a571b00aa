"""Qwen2-MoE: Qwen2 with a mixture of experts in chosen layers, beside a shared expert with a gate of its own."""

from dataclasses import replace
from typing import Any

from ..spec import MlpSpec, MoeSpec
from . import llama, qwen2, qwen3_moe
from .family import Family, UnsupportedModel, linear

MODEL_TYPES = ("qwen2_moe",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=qwen2.attention, mlp=_mlp, output="MoeModelOutputWithPast")


def _mlp(model: Any, layer: int) -> MlpSpec | MoeSpec:
    if isinstance(spec := qwen3_moe.mlp(model, layer), MlpSpec):
        return spec
    if (width := model.config.shared_expert_intermediate_size) < 1:
        raise UnsupportedModel(f"shared_expert_intermediate_size={width} is not supported for qwen2_moe")
    shared = replace(llama.mlp(model, layer, "mlp.shared_expert"), intermediate_size=width)
    return replace(spec, router=linear(*spec.router.paths, f"layers.{layer}.mlp.shared_expert_gate"), shared=shared)
