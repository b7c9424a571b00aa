"""Gemma 4's mixture of experts, which runs beside the layer's dense MLP. Each branch has its own norms."""

from typing import Any

from ..spec import MlpSpec, MoeSpec, NormSpec
from ..spec.mlp import BranchNorms
from . import mixtral
from .family import linear, vector


def mixture(config: Any, path: str, dense: MlpSpec) -> MoeSpec:
    """Describe the op that takes the place of the `dense` MLP in the layer at `path`.

    The sublayer keeps its norms: `pre_feedforward_layernorm` before it, and `post_feedforward_layernorm` after it.
    """

    def norm(name: str, parameter: str = "weight") -> NormSpec:
        return NormSpec(f"{path}.{name}", "rms_norm", config.rms_norm_eps, parameter=parameter)

    norms = BranchNorms(
        before_router=norm("router", "scale"),  # The router's own norm has no gain, and this vector follows it.
        before_experts=norm("pre_feedforward_layernorm_2"),
        after_experts=norm("post_feedforward_layernorm_2"),
        after_shared=norm("post_feedforward_layernorm_1"),
        router_scale=config.hidden_size**-0.5,
    )
    return MoeSpec(
        linear(f"{path}.router.proj"),
        mixtral.expert(f"{path}.experts", config.moe_intermediate_size, dense.activation),
        config.num_experts,
        config.top_k_experts,
        normalize=True,
        shared=dense,
        gates_shared=False,
        expert_scales=vector(f"{path}.router", "per_expert_scale"),
        norms=norms,
    )
