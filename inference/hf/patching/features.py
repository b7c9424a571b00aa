"""Reads the arguments of a text model's forward that give its tokens more than an id and a position."""

from typing import Any

import torch

from ...batching.features import Features
from ...families.family import Family
from ...layers.transformer import Transformer
from ...spec import StackSpec
from . import multi_axis

COS_SIN = "_cos_sin"
"""The name under which a stem passes on the rotation of each token."""
ARGUMENTS = ("inputs_embeds", "per_layer_inputs", "visual_pos_masks", "deepstack_visual_embeds")


def read(
    body: Any, family: Family, model: Transformer, arguments: dict[str, Any], shape: tuple[int, int]
) -> Features | None:
    """Return a row for each token of the flattened batch, or None if the tokens are plain text."""
    embeddings = arguments.get("inputs_embeds")
    positions: Any = arguments.get("position_ids")
    if embeddings is not None:
        embeddings = embeddings.reshape(shape[0] * shape[1], -1)
        if family.scales_embeddings:
            embeddings = embeddings.float() * model.stack.embedding.scale
    layer_inputs = _layer_inputs(body, model.stack, arguments)
    deepstack = _deepstack(model.stack, arguments, shape) if family.takes_deepstack else None
    cos_sin = (
        multi_axis.cos_sin(model, positions, shape)
        if multi_axis.has_axes(family, positions)
        else arguments.get(COS_SIN)
    )
    if embeddings is None and deepstack is None and cos_sin is None:
        return None
    return Features(embeddings, layer_inputs, deepstack, cos_sin)


def _deepstack(stack: StackSpec, arguments: dict[str, Any], shape: tuple[int, int]) -> torch.Tensor | None:
    """Spread the features, which have rows only for the visual tokens, over all tokens."""
    layers, mask = arguments.get("deepstack_visual_embeds"), arguments.get("visual_pos_masks")
    if layers is None or not len(layers):
        return None
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool or mask.shape != shape:
        raise ValueError(f"deepstack_visual_embeds needs a boolean visual_pos_masks of shape {list(shape)}")
    visual = torch.stack(list(layers[: len(stack.layers)]), 1)
    spread = visual.new_zeros(mask.numel(), visual.shape[1], stack.hidden_size)
    spread[mask.flatten().to(spread.device)] = visual
    return spread


def _layer_inputs(body: Any, stack: StackSpec, arguments: dict[str, Any]) -> torch.Tensor | None:
    """Return the rows that stand for those of the per-layer table, `[tokens, layers * width]`, if any are needed."""
    if stack.layer_inputs is None or stack.layer_inputs.table is None:
        return None
    embeddings, rows = arguments.get("inputs_embeds"), arguments.get("per_layer_inputs")
    if embeddings is None:
        if rows is not None:
            raise ValueError("per_layer_inputs goes with inputs_embeds, and cannot be given with input_ids")
        return None
    if rows is None:  # The model searches its token embeddings for the ids.
        rows = body.get_per_layer_inputs(None, embeddings)
    shape = (*embeddings.shape[:-1], len(stack.layers), stack.layer_inputs.width)
    if not isinstance(rows, torch.Tensor) or not rows.is_floating_point():
        raise TypeError(
            f"per_layer_inputs must be a floating tensor, not {getattr(rows, 'dtype', type(rows).__name__)}"
        )
    try:
        return rows.expand(shape).reshape(-1, shape[-2] * shape[-1])
    except RuntimeError:
        raise ValueError(f"per_layer_inputs has shape {list(rows.shape)}, not {list(shape)}") from None
