"""GPT-NeoX and Pythia: QKV interleaved by head, RoPE on part of each head, and usually a parallel residual."""

from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from . import rope
from .family import Family, activation, interleaved_qkv, linear, multi_head, pre_norm

MODEL_TYPES = ("gpt_neox",)


def describe(model: Any) -> Family:
    config = model.config
    width, heads = config.hidden_size, config.num_attention_heads
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)

    def layer(path: str) -> Layer:
        qkv = interleaved_qkv(f"{path}.attention.query_key_value", heads, width // heads)
        up, down = linear(f"{path}.mlp.dense_h_to_4h"), linear(f"{path}.mlp.dense_4h_to_h")
        return pre_norm(
            multi_head(qkv, linear(f"{path}.attention.dense"), width, heads, rope=0),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
            [norm(f"{path}.input_layernorm"), norm(f"{path}.post_attention_layernorm")],
            parallel=bool(config.use_parallel_residual),
        )

    layers = tuple(layer(f"layers.{i}") for i in range(len(model.layers)))
    ropes = (rope.from_module(model.rotary_emb, config),)
    return Family(StackSpec(width, EmbeddingSpec("embed_in"), layers, ropes=ropes, final_norm=norm("final_layer_norm")))
