"""What a speech encoder's family says beyond any other's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .family import Arguments, Family


@dataclass(frozen=True, kw_only=True)
class AudioFamily(Family):
    """A stack whose `embedding.frontend` reads the forward's first argument."""

    argument: str
    """The name of that argument."""
    frame_mask: Callable[[Any, torch.Tensor, int], torch.Tensor]
    """Maps the body, its `attention_mask` and a number of frames to the boolean mask of those frames."""
    extra_outputs: Callable[[Arguments, torch.Tensor, torch.Tensor | None], dict[str, Any]] | None = None
    """Maps the arguments, the frontend's features and the mask of the frames to further fields of the output."""
    adapter: str = ""
    """A kept module that the last hidden states pass through."""
    unfused: tuple[str, ...] = ()
    """Arguments that only the stock forward follows."""
