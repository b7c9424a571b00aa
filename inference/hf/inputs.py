"""The tensors that a model is called with."""

from typing import Any

import torch

Request = dict[str, torch.Tensor]


def moved(request: Request, model: Any) -> Request:
    return {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in request.items()}


def image_shape(config: Any) -> tuple[int, ...]:
    """Return the shape of a batch of one image: `[1, channels, height, width]`."""
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 224
    return 1, getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)


def spectrogram_shape(config: Any) -> tuple[int, ...] | None:
    """Return the shape of one audio window, `[1, mel bins, frames]`, or None if the model is not like Whisper."""
    positions, bins = (getattr(config, name, None) for name in ("max_source_positions", "num_mel_bins"))
    return (1, bins, 2 * positions) if positions and bins else None
