"""GPT-NeoX and Pythia: QKV interleaved by head, RoPE on part of each head, and usually a parallel residual."""

from typing import Any

from ..config import Architecture
from . import rope
from .family import BlockMap, ModelMap, activation, interleaved_qkv, linear


def describe(model: Any) -> ModelMap:
    config = model.config
    architecture = Architecture(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        num_hidden_layers=len(model.layers),
        layer_norm_eps=config.layer_norm_eps,
        activation=activation(config, "hidden_act"),
        parallel_residual=config.use_parallel_residual,
        rotary_dim=2 * len(model.rotary_emb.inv_freq),
        rope_theta=config.rope_parameters["rope_theta"],
    )
    blocks = [
        BlockMap(
            attention_norm=f"layers.{i}.input_layernorm",
            qkv=interleaved_qkv(f"layers.{i}.attention.query_key_value", architecture.heads, architecture.head_size),
            attention_out=linear(f"layers.{i}.attention.dense"),
            mlp_norm=f"layers.{i}.post_attention_layernorm",
            up=linear(f"layers.{i}.mlp.dense_h_to_4h"),
            down=linear(f"layers.{i}.mlp.dense_4h_to_h"),
        )
        for i in range(len(model.layers))
    ]
    frequencies = rope.frequencies(model.rotary_emb)
    return ModelMap(
        architecture,
        "BaseModelOutputWithPast",
        "embed_in",
        blocks,
        final_norm="final_layer_norm",
        frequencies=frequencies,
        frequencies_switch=frequencies.switch,
    )
