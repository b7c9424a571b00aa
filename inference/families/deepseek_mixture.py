"""DeepSeek-V3's mixture of experts, which several families have: a sigmoid router and an ungated shared expert."""

from typing import Any

from ..spec import MlpSpec, MoeSpec
from ..spec.mlp import LatentSpec, SigmoidRouting
from . import mixtral
from .family import UnsupportedModel, activation, linear, vector


def mixture(model: Any, path: str, act: str = "hidden_act") -> MoeSpec:
    """Describe the module at `path`, which has `gate`, `experts` and `shared_experts`. `act` is the config's field.

    The modules tell whether the experts are gated, and whether they lie between latent projections, as in Nemotron-H.
    """
    config, module, function = model.config, model.get_submodule(path), activation(model.config, act)
    gated, shared_path = hasattr(module.experts, "gate_up_proj"), f"{path}.shared_experts"
    if not (shared_width := module.shared_experts.down_proj.in_features):
        raise UnsupportedModel(f"n_shared_experts=0 is not supported for {config.model_type}")
    up = linear(*(f"{shared_path}.{part}_proj" for part in (("gate", "up") if gated else ("up",))))
    shared, latent = MlpSpec(up, linear(f"{shared_path}.down_proj"), shared_width, function, gated), None
    if hasattr(module, "fc1_latent_proj") and config.moe_latent_size is not None:
        latent = LatentSpec(
            linear(f"{path}.fc1_latent_proj"), linear(f"{path}.fc2_latent_proj"), config.moe_latent_size
        )
    bias = vector(f"{path}.gate", "e_score_correction_bias")
    return MoeSpec(
        linear(f"{path}.gate"),
        mixtral.expert(f"{path}.experts", config.moe_intermediate_size, function, gated),
        config.n_routed_experts,
        config.num_experts_per_tok,
        bool(config.norm_topk_prob),
        shared,
        gates_shared=False,
        sigmoid=SigmoidRouting(bias, config.n_group, config.topk_group, epsilon=1e-20),
        scale=config.routed_scaling_factor,
        latent=latent,
    )
