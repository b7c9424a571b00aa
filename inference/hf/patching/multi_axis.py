"""Reads the `position_ids` of multi-axis RoPE, which place a token in time, height and width.

They are `[3, batch, length]`, or `[4, batch, length]` with a plain count first, from which transformers finds packed
sequences. Text has the same position on all three rotary axes, and multi-axis RoPE is then ordinary RoPE.
"""

from typing import Any, TypeGuard

import torch

from ...batching.packing import integers_like
from ...families.family import Family
from ...layers.transformer import Transformer


def has_axes(family: Family, positions: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(positions, torch.Tensor) and positions.dim() == 3 and family.multi_axis_positions


def fallback_reason(positions: torch.Tensor) -> str | None:
    return None if len(positions) in (1, 3, 4) else f"position_ids of shape {list(positions.shape)}"


def marks_sequences(positions: torch.Tensor) -> bool:
    """Tell whether a restart of the first axis begins another sequence."""
    return len(positions) == 4


def axes_differ(positions: torch.Tensor) -> torch.Tensor:
    """Return, for each token, whether its rotary axes differ, as those of an image do."""
    return (positions[-3:] != positions[-1]).any(0)


def cos_sin(model: Transformer, positions: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor | None:
    """Return the rotation of each token of the flattened batch, or None if the first axis gives it."""
    if (positions == positions[0]).all():
        return None
    axes = [torch.from_numpy(integers_like("position_ids", axis, shape)).expand(shape) for axis in positions[-3:]]
    return torch.from_numpy(model.ropes[0].multi_axis_cos_sin(torch.stack(axes, -1).view(-1, 3).numpy()))
