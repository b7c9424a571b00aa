"""LFM2: most layers mix their tokens with a short gated convolution, and the rest with grouped-query attention."""

from collections.abc import Callable
from typing import Any

from ..spec import AttentionSpec, EmbeddingSpec, Layer, MlpSpec, MoeSpec, NormSpec, ShortConvSpec, StackSpec
from . import llama, rope
from .family import Family, UnsupportedModel, linear, pre_norm, require

MODEL_TYPES = ("lfm2",)


def mlp(model: Any, index: int) -> MlpSpec:
    path = f"layers.{index}.feed_forward"
    up, down = linear(f"{path}.w1", f"{path}.w3"), linear(f"{path}.w2")
    return MlpSpec(up, down, model.layers[index].feed_forward.w2.in_features, "silu", gated=True)


def describe(model: Any, mlp: Callable[[Any, int], MlpSpec | MoeSpec] = mlp) -> Family:
    config = model.config
    require(config, conv_bias=False)  # With biases, stock's results depend on how much padding a prompt has.
    layers = tuple(_layer(model, i, mlp(model, i)) for i in range(min(config.num_hidden_layers, len(model.layers))))
    rotary = getattr(model, "pos_emb", None) or model.rotary_emb  # The first is LFM2-MoE's in transformers 5.17.
    return Family(
        StackSpec(
            config.hidden_size,
            EmbeddingSpec("embed_tokens"),
            layers,
            ropes=(rope.from_module(rotary, config),),
            final_norm=_norm(model, "embedding_norm"),  # Despite its name, it follows the last layer.
        )
    )


def _layer(model: Any, index: int, mlp: MlpSpec | MoeSpec) -> Layer:
    path, kind = f"layers.{index}", model.config.layer_types[index]
    if kind not in ("conv", "full_attention"):
        raise UnsupportedModel(f"layer_types has {kind!r}; only conv and full_attention are supported")
    mixer = conv(model, f"{path}.conv") if kind == "conv" else _attention(model, index)
    return pre_norm(mixer, mlp, [_norm(model, f"{path}.operator_norm"), _norm(model, f"{path}.ffn_norm")])


def conv(model: Any, path: str) -> ShortConvSpec:
    project, filters, out = (linear(f"{path}.{name}") for name in ("in_proj", "conv", "out_proj"))
    return ShortConvSpec(project, filters, out, model.config.hidden_size, model.config.conv_L_cache)


def _attention(model: Any, index: int) -> AttentionSpec:
    config, path, size = model.config, f"layers.{index}.self_attn", model.layers[index].self_attn.head_dim
    qkv, out = linear(*(f"{path}.{part}_proj" for part in "qkv")), linear(f"{path}.out_proj")
    heads, kv_heads, qk_norm = (
        config.num_attention_heads,
        config.num_key_value_heads,
        llama.qk_norm(model, index, _norm, "layernorm"),
    )
    return AttentionSpec(qkv, out, heads, kv_heads, size, size**-0.5, rope=0, qk_norm=qk_norm)


def _norm(model: Any, path: str) -> NormSpec:
    return NormSpec(path, "rms_norm", model.config.norm_eps)
