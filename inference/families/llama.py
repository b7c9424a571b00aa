"""Llama, in parts that a family derived from it can replace."""

from collections.abc import Callable
from typing import Any

from ..spec import AttentionSpec, EmbeddingSpec, Layer, MlpSpec, MoeSpec, NormSpec, Op, QkNorm, RopeSpec, StackSpec
from . import rope
from .family import Family, activation, linear, pre_norm

MODEL_TYPES = ("llama",)
Norm = Callable[[Any, str], NormSpec]


def norm(model: Any, path: str) -> NormSpec:
    return NormSpec(path, "rms_norm", model.config.rms_norm_eps)


def attention(model: Any, layer: int) -> AttentionSpec:
    config, path = model.config, f"layers.{layer}.self_attn"
    size = next(block.self_attn for block in model.layers if getattr(block, "self_attn", None)).head_dim
    qkv, out = linear(*(f"{path}.{part}_proj" for part in "qkv")), linear(f"{path}.o_proj")
    return AttentionSpec(qkv, out, config.num_attention_heads, config.num_key_value_heads, size, size**-0.5, rope=0)


def qk_norm(model: Any, layer: int, norm: Norm = norm, name: str = "norm", **fields: Any) -> QkNorm:
    queries, keys = (norm(model, f"layers.{layer}.self_attn.{part}_{name}") for part in "qk")
    return QkNorm(queries, keys, **fields)


def mlp(model: Any, layer: int, name: str = "mlp", act: str = "hidden_act") -> MlpSpec:
    config, path = model.config, f"layers.{layer}.{name}"
    up, down = linear(f"{path}.gate_proj", f"{path}.up_proj"), linear(f"{path}.down_proj")
    return MlpSpec(up, down, config.intermediate_size, activation(config, act), gated=True)


def serial(attention: Op, mlp: MlpSpec | MoeSpec, norm: Callable[[str], NormSpec]) -> Layer:
    """Build a block that runs attention and then the MLP. `norm` takes the name of a module in the layer."""
    return pre_norm(attention, mlp, [norm("input_layernorm"), norm("post_attention_layernorm")])


def parallel(attention: AttentionSpec, mlp: MlpSpec | MoeSpec, norm: Callable[[str], NormSpec]) -> Layer:
    return pre_norm(attention, mlp, [norm("input_layernorm")] * 2, parallel=True)


def describe(
    model: Any,
    *,
    norm: Norm = norm,
    attention: Callable[[Any, int], Op] = attention,
    mlp: Callable[[Any, int], MlpSpec | MoeSpec] = mlp,
    block: Callable[..., Layer] = serial,
    final_norm: str = "norm",
    embedding_scale: float = 1.0,
    ropes: tuple[RopeSpec, ...] | None = None,
    depth: int | None = None,
    causal: bool = True,
    **conventions: Any,
) -> Family:
    """Describe a Llama-like model. By default it has one rotary embedding, and at most the config's count of layers."""

    def layer(i: int) -> Layer:
        return block(attention(model, i), mlp(model, i), lambda name: norm(model, f"layers.{i}.{name}"))

    config = model.config
    stack = StackSpec(
        config.hidden_size,
        EmbeddingSpec("embed_tokens", scale=embedding_scale),
        tuple(map(layer, range(depth or min(config.num_hidden_layers, len(model.layers))))),
        causal,
        ropes=(rope.from_module(model.rotary_emb, config),) if ropes is None else ropes,
        final_norm=norm(model, final_norm),
    )
    return Family(stack, **conventions)
