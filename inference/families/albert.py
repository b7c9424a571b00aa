"""ALBERT: BERT's blocks, whose weights many layers share, and narrow embeddings."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..spec import Layer, MlpSpec, NormSpec, StackSpec
from . import bert
from .family import Arguments, Family, activation, linear, multi_head, post_norm, require

MODEL_TYPES = ("albert",)


def describe(model: Any) -> Family:
    config, width, depth = model.config, model.config.hidden_size, model.config.num_hidden_layers
    require(config, position_embedding_type="absolute")
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)

    def layer(path: str) -> Layer:
        qkv = linear(*(f"{path}.attention.{part}" for part in ("query", "key", "value")))
        up, down = linear(f"{path}.ffn"), linear(f"{path}.ffn_output")
        return post_norm(
            multi_head(qkv, linear(f"{path}.attention.dense"), width, config.num_attention_heads),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
            [norm(f"{path}.attention.LayerNorm"), norm(f"{path}.full_layer_layer_norm")],
        )

    groups = (f"encoder.albert_layer_groups.{int(i / (depth / config.num_hidden_groups))}" for i in range(depth))
    layer_lists = (f"{group}.albert_layers" for group in groups)
    layers = tuple(layer(f"{path}.{i}") for path in layer_lists for i in range(len(model.get_submodule(path))))
    project = linear("encoder.embedding_hidden_mapping_in")
    stack = StackSpec(
        width, replace(bert.embedding(config), project=project, width=config.embedding_size), layers, False
    )
    return Family(stack, "BaseModelOutputWithPooling", packed_sequences=False, pool=_pool)


def _pool(model: Any, hidden: torch.Tensor, arguments: Arguments) -> torch.Tensor | None:
    return None if model.pooler is None else model.pooler_activation(model.pooler(hidden[:, 0]))
