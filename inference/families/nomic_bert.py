"""Nomic BERT and GTE: post-norm encoders with a rotary embedding and a gated MLP."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..spec import AttentionSpec, Layer, NormSpec, StackSpec
from . import bert, llama, rope
from .family import Family, linear, post_norm

MODEL_TYPES = ("gte", "nomic_bert")


def describe(model: Any) -> Family:
    config, heads = model.config, model.config.num_attention_heads
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)

    def layer(i: int) -> Layer:
        path, size = f"layers.{i}", model.layers[i].self_attn.head_dim
        qkv, out = linear(*(f"{path}.self_attn.{part}_proj" for part in "qkv")), linear(f"{path}.self_attn.o_proj")
        return post_norm(
            AttentionSpec(qkv, out, heads, heads, size, size**-0.5, rope=0),
            llama.mlp(model, i),
            [norm(f"{path}.post_attention_layernorm"), norm(f"{path}.post_mlp_layernorm")],
        )

    embedding = replace(bert.embedding(config), positions=None)
    if model.embeddings.token_type_embeddings is None:
        embedding = replace(embedding, types=None)
    layers = tuple(map(layer, range(min(config.num_hidden_layers, len(model.layers)))))
    stack = StackSpec(config.hidden_size, embedding, layers, False, (rope.from_module(model.rotary_emb, config),))
    return Family(stack, "BaseModelOutputWithPooling", packed_sequences=False)
