"""Cuts a step's tokens into sequences, and into the pieces that CUDA's attention kernels take (cuda/attention.cuh)."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

FEW_TOKENS = 8
"""Up to so many of a sequence read their keys one by one. More share them, in tiles."""
BLOCKS_PER_MULTIPROCESSOR = 4
"""Single tokens' keys are split until there are about so many."""
SPLIT_TILES = 16
"""While tiles are fewer, their keys are split to make up to so many."""
_TILE, _MOST_SPLITS = 64, 32
_LEAST_KEYS, _LEAST_TILE_KEYS = 128, 256  # Fewer take less time than joining them would.


def sequence_starts(table: NDArray[np.void]) -> list[int]:
    """The first token of each run that shares a cache row and a first key, in rising slots."""
    rows, first, slots = table["row"], table["first"], table["slot"]
    changes = (rows[1:] != rows[:-1]) | (first[1:] != first[:-1]) | (slots[1:] < slots[:-1])
    return [0, *(np.flatnonzero(changes) + 1).tolist()]


class Pieces:
    """How a step of up to `capacity` tokens is cut. The bounds hold for any such step, as a graph needs."""

    def __init__(self, capacity: int, kv_heads: int, multiprocessors: int) -> None:
        self._spread = -(-BLOCKS_PER_MULTIPROCESSOR * multiprocessors // kv_heads)
        self.most_singles = min(capacity + self._spread, capacity * _MOST_SPLITS)
        self.split_singles = 2 * self._spread
        """Those that are parts of a token's keys are among the first so many."""
        self.most_tiles = max(capacity // (FEW_TOKENS + 1), SPLIT_TILES) * (capacity > FEW_TOKENS)
        self.nbytes = 16 * (1 + self.most_singles + self.most_tiles)

    def write(self, table: NDArray[np.void], decoded: int, out: NDArray[np.int32]) -> None:
        """The counts, and then each piece's first token, its tokens, its part of their keys and how many there are.

        The first `decoded` tokens are single. Those with the most keys come first, so that no block starts late.
        """
        decoded = max(decoded, 0) if len(table) > FEW_TOKENS else len(table)
        singles, tiles = list(range(decoded)), []
        if decoded < len(table):
            for start, stop in pairwise([*(decoded + each for each in sequence_starts(table[decoded:])), len(table)]):
                if stop - start <= FEW_TOKENS:
                    singles += range(start, stop)
                else:
                    tiles += [range(first, min(first + _TILE, stop)) for first in range(start, stop, _TILE)]
        keys = np.maximum(table["last"] - table["first"], 1).tolist()
        share, pieces = max(-(-sum(keys[token] for token in singles) // self._spread), _LEAST_KEYS), []
        for token in sorted(singles, key=keys.__getitem__, reverse=True):
            splits = min(-(-keys[token] // share), _MOST_SPLITS)
            pieces += [(token, 1, split, splits) for split in range(splits)]
        count = len(pieces)
        for tile in sorted(tiles, key=lambda tile: -keys[tile[-1]]):
            splits = max(min(keys[tile[-1]] // _LEAST_TILE_KEYS, SPLIT_TILES // len(tiles)), 1)
            pieces += [(tile.start, len(tile), split, splits) for split in range(splits)]
        out[: 1 + len(pieces)] = [(count, len(pieces) - count, 0, 0), *pieces]
