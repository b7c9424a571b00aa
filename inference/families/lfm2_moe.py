"""LFM2-MoE: LFM2 with a mixture of experts and a sigmoid router in all but its first layers."""

from dataclasses import replace
from typing import Any

from ..spec import MlpSpec, MoeSpec
from ..spec.mlp import SigmoidRouting
from . import lfm2, mixtral
from .family import Family, linear, vector

MODEL_TYPES = ("lfm2_moe",)


def describe(model: Any) -> Family:
    return replace(lfm2.describe(model, _mlp), output="MoeModelOutputWithPast")


def _mlp(model: Any, index: int) -> MlpSpec | MoeSpec:
    config, path = model.config, f"layers.{index}.feed_forward"
    if not hasattr(model.layers[index].feed_forward, "experts"):
        return lfm2.mlp(model, index)
    bias = vector(path, "expert_bias") if config.use_expert_bias else None
    return MoeSpec(
        linear(f"{path}.gate"),
        mixtral.expert(f"{path}.experts", config.moe_intermediate_size, "silu"),
        config.num_experts,
        config.num_experts_per_tok,
        bool(config.norm_topk_prob),
        sigmoid=SigmoidRouting(bias, epsilon=1e-6),
        scale=config.routed_scaling_factor,
    )
