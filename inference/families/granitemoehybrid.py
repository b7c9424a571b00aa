"""Granite 4: Granite with Mamba-2 in most layers, optional RoPE, and a shared MLP beside any mixture of experts."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, MlpSpec, MoeSpec, ScanSpec
from . import granite, mamba2_mixer, mixtral
from .family import Family, activation, is_linear_attention, linear

MODEL_TYPES = ("granitemoehybrid",)


def describe(model: Any) -> Family:
    ropes = () if model.rotary_emb is None else None
    return granite.with_multipliers(model, attention=_mixer, mlp=_mlp, ropes=ropes, output="MoeModelOutputWithPast")


def _mixer(model: Any, layer: int) -> AttentionSpec | ScanSpec:
    if is_linear_attention(model.config.layers_block_type[layer]):
        return mamba2_mixer.mixer(model, f"layers.{layer}.mamba", "hidden_act", "mamba_proj_bias")
    return replace(granite.attention(model, layer), rope=None if model.rotary_emb is None else 0)


def _mlp(model: Any, layer: int) -> MlpSpec | MoeSpec:
    config, path, act = model.config, f"layers.{layer}", activation(model.config, "hidden_act")
    up, down = (linear(f"{path}.shared_mlp.{part}_linear") for part in ("input", "output"))
    shared = MlpSpec(up, down, config.shared_intermediate_size, act, gated=True)
    if not config.num_local_experts:
        return shared
    return MoeSpec(
        linear(f"{path}.block_sparse_moe.router"),
        mixtral.expert(f"{path}.block_sparse_moe.experts", config.intermediate_size, act),
        config.num_local_experts,
        config.num_experts_per_tok,
        normalize=True,
        shared=shared,
        gates_shared=False,
    )
