"""The tensors that a model is called with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from . import traits

Request = dict[str, torch.Tensor]
_POSITIONAL = "*args"
"""The key under which the inputs of a call hold its positional arguments."""


def from_batch(batch: Any, model: Any) -> dict[str, Any]:
    """Return the inputs of a call of `model`, for one of the user's `Batches`."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, torch.Tensor) and not batch.is_floating_point() and not traits.is_plain_module(model):
        return {"input_ids": torch.atleast_2d(batch)}
    return {_POSITIONAL: batch if isinstance(batch, tuple) else (batch,)}


def call(model: Any, inputs: Mapping[str, Any]) -> Any:
    return model(*inputs.get(_POSITIONAL, ()), **{name: x for name, x in inputs.items() if name != _POSITIONAL})


def copied(inputs: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Copy every tensor in `inputs`, since a forward may change it, and give the floating ones `dtype`."""
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, dtype if x.is_floating_point() else None, copy=True), inputs
    )


def moved(request: Request, model: Any) -> Request:
    return copied(request, traits.device(model), traits.dtype(model))


def image_shape(config: Any) -> tuple[int, ...]:
    """Return the shape of a batch of one image: `[1, channels, height, width]`."""
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 224
    return 1, getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)


def spectrogram_shape(config: Any) -> tuple[int, ...] | None:
    """Return the shape of one audio window, `[1, mel bins, frames]`, or None if the model is not like Whisper."""
    positions, bins = (getattr(config, name, None) for name in ("max_source_positions", "num_mel_bins"))
    return (1, bins, 2 * positions) if positions and bins else None
