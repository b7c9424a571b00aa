"""DistilBERT: BERT's blocks under other names, with no token types and no pooler."""

from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Family, activation, linear, multi_head, post_norm

MODEL_TYPES = ("distilbert",)


def describe(model: Any) -> Family:
    config, norm = model.config, partial(NormSpec, kind="layer_norm", epsilon=1e-12)

    def layer(path: str) -> Layer:
        qkv, out = linear(*(f"{path}.attention.{part}_lin" for part in "qkv")), linear(f"{path}.attention.out_lin")
        up, down = linear(f"{path}.ffn.lin1"), linear(f"{path}.ffn.lin2")
        return post_norm(
            multi_head(qkv, out, config.dim, config.n_heads),
            MlpSpec(up, down, config.hidden_dim, activation(config, "activation")),
            [norm(f"{path}.sa_layer_norm"), norm(f"{path}.output_layer_norm")],
        )

    embedding = EmbeddingSpec(
        "embeddings.word_embeddings", positions="embeddings.position_embeddings", norm=norm("embeddings.LayerNorm")
    )
    layers = tuple(layer(f"transformer.layer.{i}") for i in range(len(model.transformer.layer)))
    return Family(StackSpec(config.dim, embedding, layers, causal=False), "BaseModelOutput", packed_sequences=False)
