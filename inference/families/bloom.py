"""BLOOM: ALiBi in place of positions, a norm after the embedding, and QKV interleaved by head."""

from typing import Any

from ..config import Architecture
from .family import BlockMap, ModelMap, interleaved_qkv, linear, require


def describe(model: Any) -> ModelMap:
    config = model.config
    require(config, apply_residual_connection_post_layernorm=False)
    if config.pretraining_tp > 1:
        require(config, slow_but_exact=False)  # That path of the stock model drops two biases a block.
    architecture = Architecture(
        hidden_size=config.hidden_size,
        intermediate_size=4 * config.hidden_size,
        heads=config.n_head,
        num_hidden_layers=len(model.h),
        layer_norm_eps=config.layer_norm_epsilon,
        activation="gelu_tanh",
        alibi=True,
    )
    blocks = [
        BlockMap(
            attention_norm=f"h.{i}.input_layernorm",
            qkv=interleaved_qkv(f"h.{i}.self_attention.query_key_value", architecture.heads, architecture.head_size),
            attention_out=linear(f"h.{i}.self_attention.dense"),
            mlp_norm=f"h.{i}.post_attention_layernorm",
            up=linear(f"h.{i}.mlp.dense_h_to_4h"),
            down=linear(f"h.{i}.mlp.dense_4h_to_h"),
        )
        for i in range(len(model.h))
    ]
    return ModelMap(
        architecture,
        "BaseModelOutputWithPastAndCrossAttentions",
        "word_embeddings",
        blocks,
        embedding_norm="word_embeddings_layernorm",
        final_norm="ln_f",
        packs=False,
    )
