"""OPT: pre-norm or post-norm, positions counted over the mask, and word embeddings that may be narrower."""

from typing import Any

import torch

from ..config import Architecture
from .family import BlockMap, ModelMap, Tokens, activation, linear

_UNUSED_ROWS = 2


def describe(model: Any) -> ModelMap:
    config, decoder = model.config, model.decoder
    architecture = Architecture(
        hidden_size=config.hidden_size,
        intermediate_size=config.ffn_dim,
        heads=config.num_attention_heads,
        num_hidden_layers=len(decoder.layers),
        layer_norm_eps=1e-5,
        activation=activation(config, "activation_function"),
        pre_layer_norm=config.do_layer_norm_before,
    )
    blocks = [
        BlockMap(
            attention_norm=f"{layer}.self_attn_layer_norm",
            qkv=linear(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
            attention_out=linear(f"{layer}.self_attn.out_proj"),
            mlp_norm=f"{layer}.final_layer_norm",
            up=linear(f"{layer}.fc1"),
            down=linear(f"{layer}.fc2"),
        )
        for layer in (f"decoder.layers.{i}" for i in range(len(decoder.layers)))
    ]
    return ModelMap(
        architecture,
        "BaseModelOutputWithPast",
        "decoder.embed_tokens",
        blocks,
        positions="decoder.embed_positions",
        final_norm=decoder.final_layer_norm and "decoder.final_layer_norm",
        project_in=decoder.project_in and linear("decoder.project_in"),
        project_out=decoder.project_out and linear("decoder.project_out"),
        body="decoder",
        place=_place,
    )


def _place(tokens: Tokens) -> torch.Tensor:
    if tokens.positions is not None:
        return tokens.positions + _UNUSED_ROWS
    if tokens.mask is None:
        return torch.arange(tokens.past, tokens.past + tokens.length, device="cpu") + _UNUSED_ROWS
    real = tokens.mask != 0
    return (real.cumsum(1) * real - 1)[:, tokens.past :] + _UNUSED_ROWS
