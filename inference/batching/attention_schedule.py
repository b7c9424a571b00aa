"""Cuts a step's tokens into sequences, and into the pieces that CUDA's attention kernels take (cuda/attention.cuh)."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_UNTILED_TOKENS = 8
"""A sequence with up to this many tokens in the step is scheduled token by token. Longer ones share keys in tiles."""
BLOCKS_PER_MULTIPROCESSOR = 4
"""The keys of single tokens are split until there are about this many thread blocks per multiprocessor."""
SPLIT_TILES = 16
"""When a step has fewer tiles than this, their keys are split to make up to this many pieces."""
_TILE_TOKENS, _MAX_SPLITS = 64, 32
_MIN_SPLIT_KEYS, _MIN_TILE_SPLIT_KEYS = 128, 256  # A smaller split takes less time than merging its result would.


def sequence_starts(table: NDArray[np.void]) -> list[int]:
    """Return the first token of each run of tokens that share a cache row and a first key, with rising slots."""
    rows, first, slots = table["row"], table["first"], table["slot"]
    changes = (rows[1:] != rows[:-1]) | (first[1:] != first[:-1]) | (slots[1:] < slots[:-1])
    return [0, *(np.flatnonzero(changes) + 1).tolist()]


class Pieces:
    """Divides a step of up to `capacity` tokens into pieces. Its bounds hold for any such step, as CUDA graphs need."""

    def __init__(self, capacity: int, kv_heads: int, multiprocessors: int) -> None:
        self._target_pieces = -(-BLOCKS_PER_MULTIPROCESSOR * multiprocessors // kv_heads)
        self.max_singles = min(capacity + self._target_pieces, capacity * _MAX_SPLITS)
        self.split_singles = 2 * self._target_pieces
        """The pieces that cover only part of a token's keys are all among the first `split_singles`."""
        self.max_tiles = max(capacity // (MAX_UNTILED_TOKENS + 1), SPLIT_TILES) * (capacity > MAX_UNTILED_TOKENS)
        self.nbytes = 16 * (1 + self.max_singles + self.max_tiles)

    def write(self, table: NDArray[np.void], decoded: int, out: NDArray[np.int32]) -> None:
        """Write the piece counts to `out`, then each piece as (first token, token count, split index, split count).

        The first `decoded` tokens are scheduled singly. Pieces with the most keys come first, so that none starts late.
        """
        decoded = max(decoded, 0) if len(table) > MAX_UNTILED_TOKENS else len(table)
        singles, tiles = list(range(decoded)), []
        if decoded < len(table):
            for start, stop in pairwise([*(decoded + i for i in sequence_starts(table[decoded:])), len(table)]):
                if stop - start <= MAX_UNTILED_TOKENS:
                    singles += range(start, stop)
                else:
                    tiles += [
                        range(first, min(first + _TILE_TOKENS, stop)) for first in range(start, stop, _TILE_TOKENS)
                    ]
        keys = np.maximum(table["last"] - table["first"], 1).tolist()
        split_keys, pieces = max(-(-sum(keys[token] for token in singles) // self._target_pieces), _MIN_SPLIT_KEYS), []
        for token in sorted(singles, key=keys.__getitem__, reverse=True):
            splits = min(-(-keys[token] // split_keys), _MAX_SPLITS)
            pieces += [(token, 1, split, splits) for split in range(splits)]
        count = len(pieces)
        for tile in sorted(tiles, key=lambda tile: -keys[tile[-1]]):
            splits = max(min(keys[tile[-1]] // _MIN_TILE_SPLIT_KEYS, SPLIT_TILES // len(tiles)), 1)
            pieces += [(tile.start, len(tile), split, splits) for split in range(splits)]
        out[: 1 + len(pieces)] = [(count, len(pieces) - count, 0, 0), *pieces]
