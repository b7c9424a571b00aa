"""DistilBERT: BERT's blocks under other names, with no token types and no pooler."""

from typing import Any

from ..config import Architecture
from .family import BlockMap, ModelMap, activation, linear


def describe(model: Any) -> ModelMap:
    config, layers = model.config, len(model.transformer.layer)
    architecture = Architecture(
        hidden_size=config.dim,
        intermediate_size=config.hidden_dim,
        heads=config.n_heads,
        num_hidden_layers=layers,
        layer_norm_eps=1e-12,
        activation=activation(config, "activation"),
        pre_layer_norm=False,
        triangular_masking=False,
    )
    blocks = [
        BlockMap(
            attention_norm=f"{layer}.sa_layer_norm",
            qkv=linear(*(f"{layer}.attention.{part}_lin" for part in "qkv")),
            attention_out=linear(f"{layer}.attention.out_lin"),
            mlp_norm=f"{layer}.output_layer_norm",
            up=linear(f"{layer}.ffn.lin1"),
            down=linear(f"{layer}.ffn.lin2"),
        )
        for layer in (f"transformer.layer.{i}" for i in range(layers))
    ]
    return ModelMap(
        architecture,
        "BaseModelOutput",
        "embeddings.word_embeddings",
        blocks,
        positions="embeddings.position_embeddings",
        embedding_norm="embeddings.LayerNorm",
        packs=False,
    )
