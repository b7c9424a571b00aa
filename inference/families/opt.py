"""OPT: pre-norm or post-norm, positions counted over the mask, and token embeddings that may be narrower."""

from functools import partial
from typing import Any

import torch

from ..batching.packing import Inputs
from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Family, activation, linear, post_norm, pre_norm, projections

MODEL_TYPES = ("opt",)
_POSITION_OFFSET = 2


def describe(model: Any) -> Family:
    config, decoder = model.config, model.decoder
    norm = partial(NormSpec, kind="layer_norm", epsilon=1e-5)

    def layer(path: str) -> Layer:
        attention = projections(f"{path}.self_attn", config.hidden_size, config.num_attention_heads)
        mlp = MlpSpec(
            linear(f"{path}.fc1"), linear(f"{path}.fc2"), config.ffn_dim, activation(config, "activation_function")
        )
        norms = [norm(f"{path}.self_attn_layer_norm"), norm(f"{path}.final_layer_norm")]
        return pre_norm(attention, mlp, norms) if config.do_layer_norm_before else post_norm(attention, mlp, norms)

    project_in = decoder.project_in and linear("decoder.project_in")
    stack = StackSpec(
        config.hidden_size,
        EmbeddingSpec("decoder.embed_tokens", positions="decoder.embed_positions", project=project_in),
        tuple(layer(f"decoder.layers.{i}") for i in range(len(decoder.layers))),
        final_norm=decoder.final_layer_norm and norm("decoder.final_layer_norm"),
        project_out=decoder.project_out and linear("decoder.project_out"),
    )
    return Family(stack, body="decoder", positions=_positions)


def _positions(inputs: Inputs) -> torch.Tensor:
    if inputs.positions is not None:
        return inputs.positions + _POSITION_OFFSET
    if inputs.mask is None:
        return torch.arange(inputs.past, inputs.past + inputs.length, device="cpu") + _POSITION_OFFSET
    is_token = inputs.mask != 0
    return (is_token.cumsum(1) * is_token - 1)[:, inputs.past :] + _POSITION_OFFSET
