"""What changes between replays of a plan, held where kernels can read it. The structs are in params/step.h."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Table = NDArray[np.int64]
"""One row for each token, with the columns below."""
ID, TYPE, POSITION, ROW, SLOT, FIRST, LAST = range(7)
COLUMNS = 7


def extremes(values: Table) -> tuple[int, int]:
    """The least and the greatest, or zeros if there are none.

    Between two steps the weights have pushed all code out of the processor's caches, and numpy's reductions then cost
    tens of microseconds however few the values are.
    """
    if values.size > 64:
        return int(values.min()), int(values.max())
    few = values.ravel().tolist() or [0]
    return min(few), max(few)


@dataclass(frozen=True)
class CacheView:
    """The key and value buffers of every layer, each `[rows, kv_heads, capacity, head_size]`."""

    layers: list[tuple[torch.Tensor, torch.Tensor]]

    @cached_property
    def slots(self) -> int:
        """How many every layer has. In a caller's cache, layers may differ."""
        return min(keys.shape[2] for keys, _ in self.layers)

    @cached_property
    def words(self) -> Table:
        return np.array([(k.data_ptr(), v.data_ptr(), k.shape[2]) for k, v in self.layers], np.int64).reshape(-1)


@dataclass(frozen=True)
class DenseMask:
    """A mask that key ranges cannot express. A step that has one holds every token of its batch, padding too."""

    bias: torch.Tensor
    """Additive, and broadcastable to `[B, heads, Q, K]`."""
    causal: bool
    windowed: bool
    """Whether the layers' windows still apply. A caller's 4-D mask replaces them and the triangle."""
    key_positions: torch.Tensor
    """`[B, K]`, for ALiBi."""
    probabilities: list[torch.Tensor] | None = None
    """If given, each layer appends its attention weights."""


class Step:
    """Room for `capacity` tokens, in one buffer so that one copy takes it to the device. Its addresses never change."""

    def __init__(self, capacity: int, layers: int, device: torch.device, rotary_dim: int = 0) -> None:
        sizes = [1, 3 * layers, capacity * COLUMNS, capacity * rotary_dim // 2]
        self._host = torch.zeros(sum(sizes), dtype=torch.int64, device="cpu")
        self._words = self._host.to(device)
        self.header, cache_layers, tokens, turns = self._words.split(sizes)
        self.cache_layers = cache_layers.view(layers, 3)
        self.tokens = tokens.view(capacity, COLUMNS)
        self.turns = turns.view(torch.float32).view(capacity, rotary_dim)
        self._header, self._cache_layers, table, host_turns = (part.numpy() for part in self._host.split(sizes))
        self._table = table.reshape(capacity, COLUMNS)
        self._turns = host_turns.view(np.float32).reshape(capacity, rotary_dim)
        self.count = 0
        self.cache = CacheView([])
        self.dense: DenseMask | None = None
        self.derived: dict[object, Any] = {}
        """What one layer works out from the current tokens and the others can use again."""

    @property
    def table(self) -> Table:
        """The current tokens, on the host."""
        return self._table[: self.count]

    def column(self, index: int) -> torch.Tensor:
        return self.tokens[: self.count, index]

    def load(
        self,
        table: Table,
        cache: CacheView | None = None,
        turns: NDArray[np.float32] | None = None,
        dense: DenseMask | None = None,
    ) -> None:
        """The caller has checked that every index in `table` lies inside the table or cache that it points into."""
        self.count, self.cache, self.dense = len(table), cache or CacheView([]), dense
        self.derived.clear()
        self._header[0] = self.count
        self._cache_layers[:] = cache.words if cache else 0
        self._table[: self.count] = table
        if turns is not None:
            self._turns[: self.count] = turns
        if self._words is not self._host:
            # CUDA stages pageable memory before this returns, so the next step may overwrite it.
            self._words.copy_(self._host, non_blocking=self._words.is_cuda)

    def release(self) -> None:
        """Lets go of the caller's cache and mask."""
        self.count, self.cache, self.dense = 0, CacheView([]), None
