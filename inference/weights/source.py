"""A model's unsharded weights on their way into the store, from either a live model or a packed folder."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from .layout import Matrix

Run = tuple[Matrix, range]
"""Some rows of a matrix."""


@dataclass(frozen=True)
class TensorSource:
    """Weights by entry name. Entries that share a weight, as a tied head does, have one object."""

    matrices: Mapping[str, Matrix]
    tensors: Mapping[str, Tensor]
    """The small tensors, as "<entry>.weight" and "<entry>.bias". A bias or a gain that the model lacks is absent."""
    input_sizes: Mapping[str, Tensor] = field(default_factory=dict)
    """The root mean square of each input of the matrices that were calibrated."""


class Stacked:
    """A lazy concatenation of row ranges from other matrices, optionally limited to some columns. Nothing is copied
    until a chunk is read, so joining, reordering and sharding take no memory."""

    def __init__(self, runs: Sequence[Run], columns: range | None = None) -> None:
        self._runs, self._columns = runs, range(runs[0][0].shape[1]) if columns is None else columns
        self._starts = [0, *accumulate(len(rows) for _, rows in runs)]
        self.shape = self._starts.pop(), len(self._columns)

    def runs_of(self, wanted: range) -> Iterator[Run]:
        """Yield the rows of the other matrices that make up the `wanted` rows."""
        for index in range(bisect_right(self._starts, wanted[0]) - 1, bisect_right(self._starts, wanted[-1])):
            (matrix, rows), offset = self._runs[index], self._starts[index]
            first = wanted.start - offset if wanted.start >= offset else (wanted.start - offset) % wanted.step
            if inside := rows[first : wanted.stop - offset : wanted.step]:
                yield matrix, inside

    def __getitem__(self, wanted: slice) -> Tensor:
        pieces = [
            matrix[rows[0] : rows[-1] + 1][:: rows.step, self._columns.start : self._columns.stop]
            for matrix, rows in self.runs_of(range(wanted.start, wanted.stop))
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def take_runs(values: Tensor, runs: Sequence[range] | None) -> Tensor:
    """Concatenate the row ranges `runs` of a small tensor, like an eager `Stacked`. None takes all rows."""
    return values if runs is None else torch.cat([values[run.start : run.stop : run.step] for run in runs])
