"""The rotary position embedding's cosines and sines, and ALiBi's slopes."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..batching.step import Integers
from ..spec import RopeSpec

_BLOCK_POSITIONS = 32


class RotaryEmbedding:
    def __init__(self, spec: RopeSpec) -> None:
        self.dim, self._long_after = spec.dim, spec.long_after
        self._short, self._long = (
            (np.array(table.angles, np.float32), np.float32(table.factor))
            for table in (spec.frequencies, spec.long_frequencies or spec.frequencies)
        )
        self._axes = spec.axes
        self._last_block: tuple[object, NDArray[np.float32]] = None, np.zeros(0, np.float32)

    def cos_sin(self, positions: Integers, length: int) -> NDArray[np.float32]:
        """Return `[tokens, dim]`, for a pass over `length` positions."""
        is_long = self._long_after is not None and length > self._long_after
        if len(positions) != 1:
            return self._compute(positions, is_long)
        # A decode step has pushed numpy's code out of the processor's caches, so it computes the next positions too.
        block, offset = divmod(positions.item(), _BLOCK_POSITIONS)
        key, values = self._last_block
        if key != (block, is_long):
            values = self._compute(block * _BLOCK_POSITIONS + np.arange(_BLOCK_POSITIONS), is_long)
            self._last_block = (block, is_long), values
        return values[offset : offset + 1]

    def multi_axis_cos_sin(self, positions: Integers) -> NDArray[np.float32]:
        """Return `[tokens, dim]` for positions of shape `[tokens, axes]`."""
        return self._compute(positions[:, self._axes], is_long=False)

    def _compute(self, positions: Integers, is_long: bool) -> NDArray[np.float32]:
        """Take a position for each token, or for each of its pairs. The angles are fp32, as they were in training."""
        frequencies, factor = self._long if is_long else self._short
        angles = (positions if positions.ndim == 2 else positions[:, None]).astype(np.float32) * frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * factor


def alibi_slopes(heads: int) -> torch.Tensor:
    """Return a geometric series for the largest power of two. Further heads take the odd terms of a finer one."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [*range(1, power + 1), *(i + 0.5 for i in range(heads - power))]
    return torch.tensor([2 ** (-8 * exponent / power) for exponent in exponents], dtype=torch.float32)
