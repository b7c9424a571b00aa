"""BERT: post-norm blocks, with learned positions and token types."""

from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Family, activation, linear, multi_head, post_norm, require

MODEL_TYPES = ("bert",)


def describe(model: Any) -> Family:
    config = model.config
    require(config, add_cross_attention=False, position_embedding_type="absolute")
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)

    def layer(path: str) -> Layer:
        qkv = linear(*(f"{path}.attention.self.{part}" for part in ("query", "key", "value")))
        out = linear(f"{path}.attention.output.dense")
        up, down = linear(f"{path}.intermediate.dense"), linear(f"{path}.output.dense")
        return post_norm(
            multi_head(qkv, out, config.hidden_size, config.num_attention_heads),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
            [norm(f"{path}.attention.output.LayerNorm"), norm(f"{path}.output.LayerNorm")],
        )

    layers = tuple(layer(f"encoder.layer.{i}") for i in range(len(model.encoder.layer)))
    stack = StackSpec(config.hidden_size, embedding(config), layers, causal=bool(config.is_decoder))
    return Family(stack, "BaseModelOutputWithPoolingAndCrossAttentions")


def embedding(config: Any) -> EmbeddingSpec:
    return EmbeddingSpec(
        "embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        types="embeddings.token_type_embeddings",
        norm=NormSpec("embeddings.LayerNorm", "layer_norm", config.layer_norm_eps),
    )
