"""OLMoE: Llama's block around OLMo 2's attention, which it may clip, and a mixture of experts."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, MoeSpec
from . import llama, mixtral, olmo2
from .family import Family, positive, require

MODEL_TYPES = ("olmoe",)


def describe(model: Any) -> Family:
    require(model.config, sliding_window=None)  # Its mask has no window, but flash attention would apply one.
    return llama.describe(model, attention=_attention, mlp=_moe, output="MoeModelOutputWithPast")


def _attention(model: Any, layer: int) -> AttentionSpec:
    return replace(olmo2.attention(model, layer), clip=positive(model.config, "clip_qkv"))


def _moe(model: Any, layer: int) -> MoeSpec:
    config = model.config
    return mixtral.moe(config, layer, config.num_experts, config.intermediate_size, config.norm_topk_prob)
