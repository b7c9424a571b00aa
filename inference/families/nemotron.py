"""Nemotron: Llama with LayerNorm1P, RoPE on part of each head, and no gate."""

from typing import Any

from . import llama
from .family import ModelMap


def describe(model: Any) -> ModelMap:
    layout = llama.describe(
        model,
        num_hidden_layers=len(model.layers),
        norm_type="layer_norm",
        zero_centered_norm=True,
        layer_norm_eps=model.config.norm_eps,
        gated_mlp=False,
    )
    return llama.with_paths(layout, up="mlp.up_proj")
