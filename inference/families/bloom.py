"""BLOOM: ALiBi in place of positions, a norm after the embedding, and QKV interleaved by head."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Family, interleaved_qkv, linear, multi_head, pre_norm, require

MODEL_TYPES = ("bloom",)


def describe(model: Any) -> Family:
    config = model.config
    if config.pretraining_tp > 1:
        require(config, slow_but_exact=False)  # That path of the stock model drops two biases a block.
    width, heads = config.hidden_size, config.n_head
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_epsilon)

    def layer(path: str) -> Layer:
        qkv = interleaved_qkv(f"{path}.self_attention.query_key_value", heads, width // heads)
        sublayers = pre_norm(
            multi_head(qkv, linear(f"{path}.self_attention.dense"), width, heads, alibi=True),
            MlpSpec(linear(f"{path}.mlp.dense_h_to_4h"), linear(f"{path}.mlp.dense_4h_to_h"), 4 * width, "gelu_tanh"),
            [norm(f"{path}.input_layernorm"), norm(f"{path}.post_attention_layernorm")],
        )
        return tuple(
            replace(sublayer, norms_residual=config.apply_residual_connection_post_layernorm) for sublayer in sublayers
        )

    embedding = EmbeddingSpec("word_embeddings", norm=norm("word_embeddings_layernorm"))
    stack = StackSpec(width, embedding, tuple(layer(f"h.{i}") for i in range(len(model.h))), final_norm=norm("ln_f"))
    return Family(stack, "BaseModelOutputWithPastAndCrossAttentions", packed_sequences=False)
