"""Llama, and the layout that the families derived from it share."""

from dataclasses import replace
from typing import Any

from ..config import Architecture
from . import rope
from .family import BlockMap, ModelMap, activation, linear


def describe(model: Any, **differences: Any) -> ModelMap:
    """`differences` are the `Architecture` fields in which a derived family departs from Llama."""
    config = model.config
    fields = {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "heads": config.num_attention_heads,
        "num_kv": config.num_key_value_heads,
        "head_dim": model.layers[0].self_attn.head_dim if model.layers else 0,
        "num_hidden_layers": min(config.num_hidden_layers, len(model.layers)),
        "norm_type": "rms_norm",
        "layer_norm_eps": getattr(config, "rms_norm_eps", None),
        "activation": activation(config, "hidden_act"),
        "gated_mlp": True,
        "rotary_dim": 2 * len(model.rotary_emb.inv_freq),
        "rope_theta": config.rope_parameters["rope_theta"],
    }
    architecture = Architecture(**fields | differences)
    blocks = [
        BlockMap(
            attention_norm=f"layers.{i}.input_layernorm",
            qkv=linear(*(f"layers.{i}.self_attn.{part}_proj" for part in "qkv")),
            attention_out=linear(f"layers.{i}.self_attn.o_proj"),
            mlp_norm=f"layers.{i}.post_attention_layernorm",
            up=linear(f"layers.{i}.mlp.gate_proj", f"layers.{i}.mlp.up_proj"),
            down=linear(f"layers.{i}.mlp.down_proj"),
        )
        for i in range(architecture.num_hidden_layers)
    ]
    frequencies = rope.frequencies(model.rotary_emb)
    return ModelMap(
        architecture,
        "BaseModelOutputWithPast",
        "embed_tokens",
        blocks,
        final_norm="norm",
        frequencies=frequencies,
        frequencies_switch=frequencies.switch,
    )


def with_paths(layout: ModelMap, **paths: str) -> ModelMap:
    """`layout` with other modules, named relative to a layer, for some fields of every `BlockMap`."""
    blocks = []
    for i, block in enumerate(layout.blocks):
        full = {field: f"layers.{i}.{path}" for field, path in paths.items()}
        changes: dict[str, Any] = {field: path if "norm" in field else linear(path) for field, path in full.items()}
        blocks.append(replace(block, **changes))
    return replace(layout, blocks=blocks)
