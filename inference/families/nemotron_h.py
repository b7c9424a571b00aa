"""Nemotron-H: each layer is one op, which is Mamba-2, attention without positions, an MLP or a mixture of experts."""

from typing import Any

from ..spec import AttentionSpec, EmbeddingSpec, MlpSpec, NormSpec, Op, StackSpec, Sublayer
from . import deepseek_mixture, mamba2_mixer
from .family import Family, activation, is_linear_attention, linear

MODEL_TYPES = ("nemotron_h",)


def describe(model: Any) -> Family:
    def norm(path: str) -> NormSpec:
        return NormSpec(path, "rms_norm", model.config.layer_norm_epsilon)

    layers = tuple((Sublayer(_op(model, i), norm(f"layers.{i}.norm")),) for i in range(len(model.layers)))
    stack = StackSpec(model.config.hidden_size, EmbeddingSpec("embeddings"), layers, final_norm=norm("norm_f"))
    return Family(stack, "MoeModelOutputWithPast")


def _op(model: Any, layer: int) -> Op:
    config, path, kind = model.config, f"layers.{layer}.mixer", model.layers[layer].block_type
    if kind == "moe":
        return deepseek_mixture.mixture(model, path, "mlp_hidden_act")
    if kind == "mlp":
        up, down = linear(f"{path}.up_proj"), linear(f"{path}.down_proj")
        return MlpSpec(up, down, config.intermediate_size, activation(config, "mlp_hidden_act"))
    if is_linear_attention(kind):
        return mamba2_mixer.mixer(model, path, "mamba_hidden_act", "use_bias")
    qkv, out, size = linear(*(f"{path}.{part}_proj" for part in "qkv")), linear(f"{path}.o_proj"), config.head_dim
    return AttentionSpec(qkv, out, config.num_attention_heads, config.num_key_value_heads, size, size**-0.5)
