"""Reads the `position_ids` of multi-axis RoPE, which place a token in time, height and width.

They are `[3, batch, length]`, or `[4, batch, length]` with a plain count first, from which transformers finds packed
sequences. Text has the same position on all three rotary axes, and multi-axis RoPE is then ordinary RoPE.
"""

from typing import Any

import torch

from ...families.family import Family


def has_axes(family: Family, positions: Any) -> bool:
    return family.multi_axis_positions and isinstance(positions, torch.Tensor) and positions.dim() == 3


def fallback_reason(positions: torch.Tensor) -> str | None:
    """Return why the last axis of `positions` cannot stand for all of them, if it cannot."""
    if len(positions) not in (1, 3, 4):
        return f"position_ids of shape {list(positions.shape)}"
    if not (positions[-3:] == positions[-1]).all():
        return "position_ids whose rotary axes differ, as those of images and video do"
    if marks_sequences(positions) and not torch.equal(positions[0].diff() == 1, positions[-1].diff() == 1):
        return "position_ids whose axes restart at different tokens"
    return None


def marks_sequences(positions: torch.Tensor) -> bool:
    """Tell whether a restart of these positions begins another sequence."""
    return len(positions) == 4
