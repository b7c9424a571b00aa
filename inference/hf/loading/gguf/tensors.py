"""A tensor in a GGUF file, whose rows can be selected and reordered while they are still bytes in the file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....weights.layout import Matrix
from ....weights.lazy import LazyMatrix
from ....weights.prequantized import Groups, QuantizedMatrix
from ....weights.source import Stacked
from .blocks import BLOCK_TYPES, FLOAT_TYPES


@dataclass(frozen=True)
class FileTensor:
    type_name: str
    shape: tuple[int, ...]
    rows: Matrix
    """uint8 `[rows, bytes]`. All axes but the last count as rows."""
    column_order: Tensor | None = None
    """Cuts each row into as many equal runs as it has elements, and gives the stored run that belongs in each place."""

    def split(self, sizes: Sequence[int]) -> list["FileTensor"]:
        """Cut the rows, or a vector's values, into matrices with these numbers of rows."""
        rows, columns = self.rows[0 : self.rows.shape[0]], self.shape[-1]
        if len(self.shape) == 1:
            rows, columns = rows.view(columns, -1), 1
        return [replace(self, shape=(len(part), columns), rows=part) for part in rows.split_with_sizes(sizes)]

    def reorder_rows(self, index: Tensor) -> "FileTensor":
        return replace(self, rows=_Reordered(self.rows, index))

    def unbind(self) -> list["FileTensor"]:
        """Return each expert's matrix."""
        experts, outputs, _ = self.shape
        return self.split([outputs] * experts)

    def interleave(self, other: "FileTensor") -> "FileTensor":
        """Return the matrix whose even rows are this one's, and whose odd rows are those of `other`."""
        return self._joined(other, _Interleaved(self.rows, other.rows))

    def concatenate(self, other: "FileTensor") -> "FileTensor":
        return self._joined(other, Stacked([(part.rows, range(part.shape[0])) for part in (self, other)]))

    def _joined(self, other: "FileTensor", rows: Matrix) -> "FileTensor":
        if (self.type_name, self.shape) != (other.type_name, other.shape):
            kinds = " and ".join(f"{part.type_name} {list(part.shape)}" for part in (self, other))
            raise ValueError(f"This model's gate and up matrices must be alike, but they are {kinds}")
        return replace(self, shape=(2 * self.shape[0], self.shape[1]), rows=rows)

    def lazy(self, dtype: torch.dtype, transposed: bool = False) -> LazyMatrix:
        matrix = _FloatMatrix(self) if self.type_name in FLOAT_TYPES else _BlockMatrix(self)
        return LazyMatrix(matrix, dtype, transposed)

    def read(self) -> Tensor:
        """Return all the values of a small tensor, in fp32."""
        return self.lazy(torch.float32).materialize().view(self.shape)

    def in_column_order(self, values: Tensor) -> Tensor:
        if self.column_order is None:
            return values
        return values.unflatten(1, (len(self.column_order), -1)).index_select(1, self.column_order).flatten(1)


class _FloatMatrix:
    def __init__(self, tensor: FileTensor) -> None:
        self._tensor, self.shape = tensor, (tensor.rows.shape[0], tensor.shape[-1])

    def __getitem__(self, rows: slice) -> Tensor:
        tensor = self._tensor
        return tensor.in_column_order(tensor.rows[rows].view(FLOAT_TYPES[tensor.type_name]))


class _BlockMatrix(QuantizedMatrix):
    def __init__(self, tensor: FileTensor) -> None:
        self._tensor, self._type = tensor, BLOCK_TYPES[tensor.type_name]
        super().__init__(self._type.scheme, (tensor.rows.shape[0], tensor.shape[-1]))
        if tensor.column_order is not None and (run := self.shape[1] // len(tensor.column_order)) % self.scheme.group:
            raise ValueError(f"Heads of {run} values cannot be reordered in {self.scheme.name}, whose groups are wider")

    def groups(self, rows: slice) -> Groups:
        groups = self._type.unpack(self._tensor.rows[rows])
        return Groups(*(self._tensor.in_column_order(part) for part in groups if part is not None))


class _Reordered:
    def __init__(self, rows: Matrix, index: Tensor) -> None:
        self._rows, self._index, self.shape = rows[0 : rows.shape[0]], index, rows.shape

    def __getitem__(self, rows: slice) -> Tensor:
        return self._rows.index_select(0, self._index[rows])


class _Interleaved:
    def __init__(self, even: Matrix, odd: Matrix) -> None:
        self._halves, self.shape = (even, odd), (2 * even.shape[0], even.shape[1])

    def __getitem__(self, rows: slice) -> Tensor:
        pairs = torch.stack([half[rows.start // 2 : (rows.stop + 1) // 2] for half in self._halves], 1)
        return pairs.flatten(0, 1)[rows.start % 2 :][: rows.stop - rows.start]
