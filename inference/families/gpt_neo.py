"""GPT-Neo: unscaled scores, and a window in the layers that are marked local."""

from typing import Any

from ..config import Architecture
from .family import BlockMap, ModelMap, activation, linear


def describe(model: Any) -> ModelMap:
    config = model.config
    local = tuple(i for i, block in enumerate(model.h) if block.attn.attention_type == "local")
    architecture = Architecture(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size or 4 * config.hidden_size,
        heads=config.num_heads,
        num_hidden_layers=len(model.h),
        layer_norm_eps=config.layer_norm_epsilon,
        activation=activation(config, "activation_function"),
        scale_attention=False,
        local_attention=bool(local),
        window_size=config.window_size,
        local_layers=local,
    )
    blocks = [
        BlockMap(
            attention_norm=f"h.{i}.ln_1",
            qkv=linear(*(f"h.{i}.attn.attention.{part}_proj" for part in "qkv")),
            attention_out=linear(f"h.{i}.attn.attention.out_proj"),
            mlp_norm=f"h.{i}.ln_2",
            up=linear(f"h.{i}.mlp.c_fc"),
            down=linear(f"h.{i}.mlp.c_proj"),
        )
        for i in range(len(model.h))
    ]
    output = "BaseModelOutputWithPast"
    return ModelMap(
        architecture, output, "wte", blocks, positions="wpe", types="wte", final_norm="ln_f", always_causal=True
    )
