"""Llama, in parts that a family derived from it can replace."""

from collections.abc import Callable
from typing import Any

from ..spec import AttentionSpec, EmbeddingSpec, Layer, MlpSpec, NormSpec, RopeSpec, StackSpec
from . import rope
from .family import (
    Family,
    activation,
    linear,
    pre_norm,
)

MODEL_TYPES = ("llama",)


def norm(model: Any, path: str) -> NormSpec:
    return NormSpec(path, "rms_norm", model.config.rms_norm_eps)


def attention(model: Any, layer: int) -> AttentionSpec:
    config, at, size = model.config, f"layers.{layer}.self_attn", model.layers[0].self_attn.head_dim
    qkv, out = linear(*(f"{at}.{part}_proj" for part in "qkv")), linear(f"{at}.o_proj")
    return AttentionSpec(qkv, out, config.num_attention_heads, config.num_key_value_heads, size, size**-0.5, rope=0)


def mlp(model: Any, layer: int) -> MlpSpec:
    config, at = model.config, f"layers.{layer}.mlp"
    up, down = linear(f"{at}.gate_proj", f"{at}.up_proj"), linear(f"{at}.down_proj")
    return MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act"), gated=True)


def describe(
    model: Any,
    *,
    norm: Callable[[Any, str], NormSpec] = norm,
    attention: Callable[[Any, int], AttentionSpec] = attention,
    mlp: Callable[[Any, int], MlpSpec] = mlp,
    embedding_scale: float = 1.0,
    ropes: tuple[RopeSpec, ...] = (),
    depth: int | None = None,
) -> Family:
    """By default there is one rotary embedding, and no more layers run than the config counts."""

    def layer(i: int) -> Layer:
        norms = [norm(model, f"layers.{i}.{name}_layernorm") for name in ("input", "post_attention")]
        return pre_norm(attention(model, i), mlp(model, i), norms)

    config = model.config
    stack = StackSpec(
        config.hidden_size,
        EmbeddingSpec("embed_tokens", scale=embedding_scale),
        tuple(map(layer, range(depth or min(config.num_hidden_layers, len(model.layers))))),
        ropes=ropes or (rope.of_module(model.rotary_emb, config),),
        final_norm=norm(model, "norm"),
    )
    return Family(stack)
