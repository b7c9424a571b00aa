"""GPT-2: learned positions, and matrices stored transposed."""

from typing import Any

from ..config import Architecture
from .family import BlockMap, Matrix, ModelMap, activation, require


def describe(model: Any) -> ModelMap:
    config = model.config
    require(config, add_cross_attention=False)
    architecture = Architecture(
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        num_hidden_layers=len(model.h),
        layer_norm_eps=config.layer_norm_epsilon,
        activation=activation(config, "activation_function"),
        scale_attention=config.scale_attn_weights,
        scale_attn_by_inverse_layer_idx=config.scale_attn_by_inverse_layer_idx,
    )
    blocks = [
        BlockMap(
            attention_norm=f"h.{i}.ln_1",
            qkv=Matrix((f"h.{i}.attn.c_attn",), transposed=True),
            attention_out=Matrix((f"h.{i}.attn.c_proj",), transposed=True),
            mlp_norm=f"h.{i}.ln_2",
            up=Matrix((f"h.{i}.mlp.c_fc",), transposed=True),
            down=Matrix((f"h.{i}.mlp.c_proj",), transposed=True),
        )
        for i in range(len(model.h))
    ]
    output = "BaseModelOutputWithPastAndCrossAttentions"
    return ModelMap(architecture, output, "wte", blocks, positions="wpe", types="wte", final_norm="ln_f")
