"""GPTBigCode (StarCoder): GPT-2 with ordinary linear layers, and usually one KV head."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Family, activation, interleaved_qkv, linear, multi_head, pre_norm, require

MODEL_TYPES = ("gpt_bigcode",)


def describe(model: Any) -> Family:
    config, width, heads = model.config, model.config.n_embd, model.config.n_head
    require(config, add_cross_attention=False)
    kv_heads = 1 if config.multi_query else heads
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_epsilon)

    def layer(path: str) -> Layer:
        qkv = interleaved_qkv(f"{path}.attn.c_attn", kv_heads, width // heads, heads // kv_heads)
        attention = multi_head(qkv, linear(f"{path}.attn.c_proj"), width, heads)
        up, down = linear(f"{path}.mlp.c_fc"), linear(f"{path}.mlp.c_proj")
        return pre_norm(
            replace(attention, kv_heads=kv_heads, scale=attention.scale if config.scale_attn_weights else 1.0),
            MlpSpec(up, down, config.n_inner or 4 * width, activation(config, "activation_function")),
            [norm(f"{path}.ln_1"), norm(f"{path}.ln_2")],
        )

    layers = tuple(layer(f"h.{i}") for i in range(len(model.h)))
    stack = StackSpec(width, EmbeddingSpec("wte", positions="wpe"), layers, final_norm=norm("ln_f"))
    return Family(stack, "BaseModelOutputWithPastAndCrossAttentions", types_are_tokens=True)
