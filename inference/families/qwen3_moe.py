"""Qwen3-MoE: Qwen3 with a mixture of experts in chosen layers. A sliding window, if set, applies to every layer."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, MlpSpec, MoeSpec
from . import llama, mistral, mixtral
from .family import Family

MODEL_TYPES = ("qwen3_moe",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=_attention, mlp=mlp, output="MoeModelOutputWithPast")


def mlp(model: Any, layer: int) -> MlpSpec | MoeSpec:
    config = model.config
    if not hasattr(model.layers[layer].mlp, "experts"):
        return llama.mlp(model, layer)
    return mixtral.moe(config, layer, config.num_experts, config.moe_intermediate_size, config.norm_topk_prob)


def _attention(model: Any, layer: int) -> AttentionSpec:
    return replace(mistral.attention(model, layer), qk_norm=llama.qk_norm(model, layer))
