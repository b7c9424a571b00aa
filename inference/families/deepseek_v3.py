"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and a mixture of experts in all but the first few layers."""

from dataclasses import replace
from typing import Any

from ..spec import LatentAttentionSpec, MlpSpec, MoeSpec, NormSpec
from ..spec.latent_attention import LowRankQueries
from . import deepseek_mixture, llama, rope
from .family import Family, linear, require

MODEL_TYPES = ("deepseek_v3", "glm4_moe_lite")


def describe(model: Any) -> Family:
    config = model.config
    require(config, num_key_value_heads=config.num_attention_heads)
    rotary = replace(rope.from_module(model.rotary_emb, config), interleaved=bool(config.rope_interleave))
    # In older releases of transformers, these models do not return their routers' logits.
    output = "MoeModelOutputWithPast" if "router_logits" in model._can_record_outputs else "BaseModelOutputWithPast"
    return llama.describe(model, attention=attention, mlp=_mlp, ropes=(rotary,), output=output)


def attention(model: Any, layer: int) -> LatentAttentionSpec:
    config, path, module = model.config, f"layers.{layer}.self_attn", model.layers[layer].self_attn

    def norm(name: str) -> NormSpec:  # These norms do not take the config's epsilon.
        return NormSpec(f"{path}.{name}", "rms_norm", module.get_submodule(name).variance_epsilon)

    low_rank = None
    if config.q_lora_rank is not None:
        low_rank = LowRankQueries(linear(f"{path}.q_a_proj"), norm("q_a_layernorm"), config.q_lora_rank)
    return LatentAttentionSpec(
        qkv=linear(f"{path}.kv_a_proj_with_mqa"),
        out=linear(f"{path}.o_proj"),
        heads=config.num_attention_heads,
        kv_heads=1,
        head_size=config.kv_lora_rank + config.qk_rope_head_dim,
        scale=module.scaling,  # It includes YaRN's mscale.
        rope=0,
        values_from_keys=True,
        latent_size=config.kv_lora_rank,
        latent_norm=norm("kv_a_layernorm"),
        expand=linear(f"{path}.kv_b_proj"),
        queries=linear(f"{path}.q_proj" if low_rank is None else f"{path}.q_b_proj"),
        low_rank=low_rank,
        unrotated_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
    )


def _mlp(model: Any, layer: int) -> MlpSpec | MoeSpec:
    if hasattr(model.layers[layer].mlp, "experts"):
        return deepseek_mixture.mixture(model, f"layers.{layer}.mlp")
    return llama.mlp(model, layer)
