"""BERT: post-norm blocks, with learned positions and token types."""

from typing import Any

from ..config import Architecture
from .family import BlockMap, ModelMap, activation, linear, require


def describe(model: Any) -> ModelMap:
    config = model.config
    require(config, add_cross_attention=False, position_embedding_type="absolute")
    architecture = Architecture(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        num_hidden_layers=len(model.encoder.layer),
        layer_norm_eps=config.layer_norm_eps,
        activation=activation(config, "hidden_act"),
        pre_layer_norm=False,
        triangular_masking=bool(config.is_decoder),
    )
    blocks = [
        BlockMap(
            attention_norm=f"{layer}.attention.output.LayerNorm",
            qkv=linear(*(f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))),
            attention_out=linear(f"{layer}.attention.output.dense"),
            mlp_norm=f"{layer}.output.LayerNorm",
            up=linear(f"{layer}.intermediate.dense"),
            down=linear(f"{layer}.output.dense"),
        )
        for layer in (f"encoder.layer.{i}" for i in range(len(model.encoder.layer)))
    ]
    return ModelMap(
        architecture,
        "BaseModelOutputWithPoolingAndCrossAttentions",
        "embeddings.word_embeddings",
        blocks,
        positions="embeddings.position_embeddings",
        types="embeddings.token_type_embeddings",
        embedding_norm="embeddings.LayerNorm",
    )
