"""MPNet: RoBERTa with no token types, and one relative position bias for all layers."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..spec import Layer, MlpSpec, NormSpec, RelativeBias, StackSpec
from . import bert, roberta
from .family import Family, UnsupportedModel, activation, linear, multi_head, post_norm

MODEL_TYPES = ("mpnet",)


def describe(model: Any) -> Family:
    config, width, encoder = model.config, model.config.hidden_size, model.encoder
    # transformers' buckets do not follow the config: there are 32, and they reach 128 positions.
    buckets = encoder.relative_position_bucket(torch.arange(-128, 129, device="cpu")).tolist()
    if len(encoder.relative_attention_bias.weight) <= max(buckets):
        raise UnsupportedModel(f"relative_attention_num_buckets={config.relative_attention_num_buckets} is too few")
    bias = RelativeBias("encoder.relative_attention_bias", tuple(buckets))
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)

    def layer(path: str) -> Layer:
        qkv, out = linear(*(f"{path}.attention.attn.{part}" for part in "qkv")), linear(f"{path}.attention.attn.o")
        up, down = linear(f"{path}.intermediate.dense"), linear(f"{path}.output.dense")
        return post_norm(
            multi_head(qkv, out, width, config.num_attention_heads, relative_bias=bias),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
            [norm(f"{path}.attention.LayerNorm"), norm(f"{path}.output.LayerNorm")],
        )

    layers = tuple(layer(f"encoder.layer.{i}") for i in range(len(encoder.layer)))
    stack = StackSpec(width, replace(bert.embedding(config), types=None), layers, causal=False)
    positions = partial(roberta.positions, model.embeddings.padding_idx)
    return Family(stack, "BaseModelOutputWithPooling", positions=positions, packed_sequences=False, always_pools=True)
