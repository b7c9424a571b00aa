"""Runs the blocks of a vision tower one at a time, on an arena that they share."""

import sys
from typing import Any

import torch

from ..batching.features import Features
from ..batching.packing import in_one_row
from ..batching.patches import Patches, pack_patches
from ..config import Execution
from ..layers.transformer import Transformer
from ..system import cooperative, huge_pages
from .runner import Runner


class TowerRunner:
    """Each block is a transformer of one layer, and all have the same sizes. A block's kernels take milliseconds, so
    it launches them one by one, with no recorded plan."""

    def __init__(self, first_block: Transformer) -> None:
        self._runner = Runner(first_block, Execution(enable_cuda_graph=False, prefix_cache_mb=0))
        self._chunk_size = self._runner.chunk_size
        self._runner.chunk_size = sys.maxsize  # An image is longer than a chunk, and the next block needs its arena.
        self._last_packed: tuple[Any, ...] = ()

    def pack(
        self, rows: int, length: int, mask: torch.Tensor | None, boundaries: torch.Tensor | None
    ) -> Patches | None:
        """Call `pack_patches`, unless the block before this one was given the same objects."""
        last = self._last_packed
        if not last or last[0] != (rows, length) or last[1] is not mask or last[2] is not boundaries:
            self._last_packed = last = (rows, length), mask, boundaries, pack_patches(rows, length, mask, boundaries)
        return last[3]

    def run(self, block: Transformer, patches: Patches, features: Features) -> torch.Tensor:
        """Return the block's output, in the shape and dtype of the embeddings in `features`."""
        hidden = features.embeddings
        assert hidden is not None
        result, start = huge_pages.empty(hidden.shape, hidden.dtype, hidden.device), 0
        for table in patches.batch.chunks(self._chunk_size, whole_sequences=True):
            chunk, start = slice(start, start + len(table)), start + len(table)
            rows = chunk if patches.order is None else patches.order[chunk]
            with self._runner.bucket(len(table)) as bucket:
                arena = bucket.arena
                block.load(arena, in_one_row(table), arena.scratch_cache, 0, causal=False)
                block.load_features(arena, slice(len(table)), features[rows])
                block(arena)
                result[rows] = arena.hidden[: len(table)].to(result.dtype)
            cooperative.pause()
        return result

    def release(self) -> None:
        """Free the arenas, and forget the last mask."""
        self._last_packed = ()
        self._runner.release()
