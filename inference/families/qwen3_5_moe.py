"""The text model of Qwen3.5-MoE: Qwen3.5 with Qwen2-MoE's mixture of experts in every layer."""

from typing import Any

from ..spec import MoeSpec
from . import mixtral, qwen2_moe, qwen3_5
from .family import Family

MODEL_TYPES = ("qwen3_5_moe_text",)


def describe(model: Any) -> Family:
    return qwen3_5.hybrid(model, mixture, output="MoeModelOutputWithPast")


def mixture(model: Any, layer: int) -> MoeSpec:
    config = model.config
    routed = mixtral.moe(config, layer, config.num_experts, config.moe_intermediate_size, normalize=True)
    return qwen2_moe.with_shared_expert(config, layer, routed)
