"""A model's unsharded weights on their way into the store, from either a live model or a packed folder."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from .layout import Matrix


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

    def __init__(self, runs: Sequence[tuple[Matrix, range]], columns: range | None = None) -> None:
        self._runs, self._columns = runs, range(runs[0][0].shape[1]) if columns is None else columns
        self._starts = [0, *accumulate(len(rows) for _, rows in runs)]
        self.shape = self._starts.pop(), len(self._columns)

    @property
    def parts(self) -> list[Matrix]:
        """The distinct matrices that the rows come from."""
        return list({id(matrix): matrix for matrix, _ in self._runs}.values())

    def map(self, function: Callable[[Matrix], Matrix]) -> "Stacked":
        """Return the same rows, with all their columns, of the matrices that `function` makes from the parts."""
        mapped = {id(matrix): function(matrix) for matrix in self.parts}
        return Stacked([(mapped[id(matrix)], rows) for matrix, rows in self._runs])

    def __getitem__(self, wanted: slice) -> Tensor:
        pieces = []
        for index in range(bisect_right(self._starts, wanted.start) - 1, bisect_right(self._starts, wanted.stop - 1)):
            (matrix, rows), offset = self._runs[index], self._starts[index]
            inside = rows[max(wanted.start - offset, 0) : wanted.stop - offset]
            covering = matrix[inside.start : inside.stop - inside.step + 1]
            pieces.append(covering[:: inside.step, self._columns.start : self._columns.stop])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def take_runs(values: Tensor, runs: Sequence[range] | None) -> Tensor:
    """Concatenate the row ranges `runs` of a small tensor, like an eager `Stacked`. None takes all rows."""
    return values if runs is None else torch.cat([values[run.start : run.stop : run.step] for run in runs])
