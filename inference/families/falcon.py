"""Falcon: QKV interleaved by KV head, and usually a parallel residual with one norm or two."""

from functools import partial
from typing import Any

from ..spec import AttentionSpec, EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from . import rope
from .family import Family, activation, interleaved_qkv, linear, pre_norm, require

MODEL_TYPES = ("falcon",)


def describe(model: Any) -> Family:
    config, width, heads = model.config, model.config.hidden_size, model.config.num_attention_heads
    require(config, alibi=False)  # The stock model rounds that bias to bf16, in every dtype.
    new_decoder, size = config.new_decoder_architecture, width // heads
    if new_decoder:
        require(config, parallel_attn=True)
    kv_heads = config.num_kv_heads if new_decoder else 1 if config.multi_query else heads
    names = ["input_layernorm", "input_layernorm" if config.parallel_attn else "post_attention_layernorm"]
    names = ["ln_attn", "ln_mlp"] if new_decoder and config.num_ln_in_parallel_attn in (None, 2) else names
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_epsilon)

    def layer(path: str) -> Layer:
        qkv = interleaved_qkv(f"{path}.self_attention.query_key_value", kv_heads, size, heads // kv_heads)
        up, down = linear(f"{path}.mlp.dense_h_to_4h"), linear(f"{path}.mlp.dense_4h_to_h")
        return pre_norm(
            AttentionSpec(qkv, linear(f"{path}.self_attention.dense"), heads, kv_heads, size, size**-0.5, rope=0),
            MlpSpec(up, down, config.ffn_hidden_size, activation(config, "activation")),
            [norm(f"{path}.{name}") for name in names],
            parallel=bool(config.parallel_attn),
        )

    layers, ropes = tuple(layer(f"h.{i}") for i in range(len(model.h))), (rope.from_module(model.rotary_emb, config),)
    stack = StackSpec(width, EmbeddingSpec("word_embeddings"), layers, ropes=ropes, final_norm=norm("ln_f"))
    return Family(stack, "BaseModelOutputWithPastAndCrossAttentions")
