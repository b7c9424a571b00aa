"""Cuts a step's tokens into sequences, and into the pieces that CUDA's attention kernels take (cuda/attention.cuh)."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

FEW_TOKENS = 8
"""Up to so many of a sequence read their keys one by one, split over blocks. More share them, in tiles."""
_TILE = 64


def sequence_starts(table: NDArray[np.void]) -> list[int]:
    """The first token of each run that shares a cache row and a first key, in rising slots."""
    rows, first, slots = table["row"], table["first"], table["slot"]
    changes = (rows[1:] != rows[:-1]) | (first[1:] != first[:-1]) | (slots[1:] < slots[:-1])
    return [0, *(np.flatnonzero(changes) + 1).tolist()]


def most_tiles(tokens: int) -> int:
    return tokens // (FEW_TOKENS + 1)


def write_pieces(table: NDArray[np.void], decoded: int, out: NDArray[np.int32]) -> None:
    """`out` is `[capacity + 1, 2]`: how many single tokens and tiles there are, and each one's first token and count.

    The first `decoded` tokens are single. Later tiles have more keys, so they come first.
    """
    decoded = max(decoded, 0) if len(table) > FEW_TOKENS else len(table)
    singles, tiles = list(range(decoded)), []
    if decoded < len(table):
        for start, stop in pairwise([*(decoded + each for each in sequence_starts(table[decoded:])), len(table)]):
            if stop - start <= FEW_TOKENS:
                singles += range(start, stop)
            else:
                tiles += [(first, min(_TILE, stop - first)) for first in range(start, stop, _TILE)]
    out[0], out[1 : 1 + len(singles), 0] = (len(singles), len(tiles)), singles
    if tiles:
        out[1 + len(singles) :][: len(tiles)] = tiles[::-1]
