"""Aligns tokens with frames of audio by dynamic time warping over cross-attention, with transformers' results.

The ties, the NaNs and the fp32 sums all follow transformers, since each of them can move a word's time."""

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def start_frames(weights: torch.Tensor, filter_width: int) -> list[int]:
    """Return the frame at which each token starts, given the attention weights `[heads, tokens, frames]`."""
    total = np.zeros(weights.shape[1:], np.float32)
    for head in weights.cpu():
        deviations = head - head.mean(0)
        spread = deviations.double().square().mean(0).sqrt().float()  # In fp32 the square of a small weight is 0.
        total += median_filter((deviations / spread).numpy(), filter_width)
    return cheapest_path(total / np.float32(-len(weights)))


def median_filter(values: Floats, width: int) -> Floats:
    """Return the running median of each row, which is mirrored at its ends. NaN counts as the largest value."""
    if width <= 0 or width % 2 == 0:
        raise ValueError(f"median_filter_width must be a positive odd number, not {width}")
    half, frames = width // 2, values.shape[1]
    if frames <= half:
        return values
    padded = np.pad(values, ((0, 0), (half, half)), "reflect")
    # Of any `half + 2` values of a window, neither the least nor the greatest is needed for its median. So drop those
    # two and take in one more, until one is left.
    window = [padded[:, shift : shift + frames] for shift in range(width)]
    kept, unseen = window[: half + 2], window[half + 2 :]
    while len(kept) > 1:
        low, high, between = np.fmin(*kept[:2]), np.maximum(*kept[:2]), []
        for index, value in enumerate(kept[2:], 3):
            above_low = np.maximum(low, value)
            between.append(np.fmin(high, above_low))
            if index < len(kept):
                low, high = np.fmin(low, value), np.maximum(high, value)
        kept, unseen = between + unseen[:1], unseen[1:]
    return kept[0]


def cheapest_path(costs: Floats) -> list[int]:
    """Return the first column in each row of the cheapest path from one corner of `costs` to the other, which steps
    right, down or both. A row that the path leaves before the first column, as it does among NaNs, gets -1."""
    rows, columns = costs.shape
    total = _path_costs(costs).item
    starts, row, column = [-1] * rows, rows, columns
    while row and column:
        starts[row - 1], diagonal = column - 1, row + column
        both, above, left = total(diagonal - 2, row - 1), total(diagonal - 1, row - 1), total(diagonal - 1, row)
        if both < above and both < left:
            row, column = row - 1, column - 1
        elif above < both and above < left:
            row -= 1
        else:
            column -= 1
            starts[row - 1] = column - 1
    return starts


def _path_costs(costs: Floats) -> Floats:
    """Return the cost of reaching each cell, at `[row + column, row]`, counting both from 1. The cells of such a
    diagonal depend only on the two diagonals before it, so they are computed together."""
    rows, columns = costs.shape
    total = np.full((rows + columns + 1, rows + 1), np.inf, np.float32)
    total[0, 0] = 0
    for row in range(1, rows + 1):
        total[row + 1 : row + 1 + columns, row] = costs[row - 1]
    upper, same = list(total[:, :-1]), list(total[:, 1:])
    with np.errstate(invalid="ignore"):
        for both, above, left, cells in zip(upper, upper[1:], same[1:], same[2:], strict=False):
            least = np.minimum(both, above)
            cells += np.where((least < left) & (both != above), least, left)
    return total
