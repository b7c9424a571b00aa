"""The forward's `per_layer_inputs`, which stand for the rows of the per-layer table beside `inputs_embeds`."""

from typing import Any

import torch

from ...spec import StackSpec


def given_rows(body: Any, stack: StackSpec, arguments: dict[str, Any]) -> torch.Tensor | None:
    """Return `[tokens, layers * width]` in the order of the flattened batch, or None if the kernels need none."""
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
