"""LFM3: LFM2 with a gate on each attention head, sliding windows in some layers, and a norm after each sublayer."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, EmbeddingSpec, Layer, StackSpec, Sublayer
from . import lfm2, llama, rope
from .family import Family, is_sliding, linear, require, window

MODEL_TYPES = ("lfm3",)


def describe(model: Any) -> Family:
    config = model.config
    require(config, conv_bias=False)  # With biases, stock's results depend on how much padding a prompt has.
    layers = tuple(_layer(model, index) for index in range(min(config.num_hidden_layers, len(model.layers))))
    ropes, final_norm = rope.by_layer_type(model.rotary_emb, config), llama.norm(model, "embedding_norm")
    return Family(StackSpec(config.hidden_size, EmbeddingSpec("embed_tokens"), layers, True, ropes, final_norm))


def _layer(model: Any, index: int) -> Layer:
    config, path = model.config, f"layers.{index}"
    mixer = lfm2.conv(model, f"{path}.conv") if config.layer_types[index] == "conv" else _attention(model, index)
    has_out_norms = hasattr(model.layers[index].post_ffn_norm, "weight")  # Without `use_sandwich_norm`, an Identity.
    return tuple(
        Sublayer(
            op,
            pre_norm=llama.norm(model, f"{path}.{name}_norm"),
            out_norm=llama.norm(model, f"{path}.post_{name}_norm") if has_out_norms else None,
        )
        for op, name in ((mixer, "operator"), (lfm2.mlp(model, index), "ffn"))
    )


def _attention(model: Any, index: int) -> AttentionSpec:
    config, kind = model.config, model.config.layer_types[index]
    spec = replace(
        llama.attention(model, index),
        window=window(config, "sliding_window") if is_sliding(kind) else 0,
        rope=rope.index(config, kind),
        qk_norm=llama.qk_norm(model, index),
    )
    if model.layers[index].self_attn.g_proj is None:
        return spec
    return replace(spec, qkv=linear(*spec.qkv.paths, f"layers.{index}.self_attn.g_proj"), output_gate="head")
