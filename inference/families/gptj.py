"""GPT-J: one norm feeds both the attention and the MLP, and RoPE turns neighbouring channels."""

from typing import Any

from ..config import Architecture
from .family import BlockMap, ModelMap, UnsupportedModel, activation, linear


def describe(model: Any) -> ModelMap:
    config = model.config
    if not config.rotary_dim:
        raise UnsupportedModel(f"rotary_dim={config.rotary_dim!r} is not supported for gptj: give the channels to turn")
    architecture = Architecture(
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        num_hidden_layers=len(model.h),
        layer_norm_eps=config.layer_norm_epsilon,
        activation=activation(config, "activation_function"),
        parallel_residual=True,
        rotary_dim=config.rotary_dim,
        rope_theta=10000.0,
        rotate_every_two=True,
    )
    blocks = [
        BlockMap(
            attention_norm=f"h.{i}.ln_1",
            qkv=linear(*(f"h.{i}.attn.{part}_proj" for part in "qkv")),
            attention_out=linear(f"h.{i}.attn.out_proj"),
            mlp_norm=f"h.{i}.ln_1",
            up=linear(f"h.{i}.mlp.fc_in"),
            down=linear(f"h.{i}.mlp.fc_out"),
        )
        for i in range(len(model.h))
    ]
    return ModelMap(architecture, "BaseModelOutputWithPast", "wte", blocks, types="wte", final_norm="ln_f")
