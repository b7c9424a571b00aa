"""A tensor in a GGUF file, whose rows can be selected and reordered while they are still bytes in the file."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....weights.layout import Matrix
from ....weights.lazy import LazyMatrix
from ....weights.prequantized import Groups, QuantizedMatrix
from .blocks import BLOCK_TYPES, FLOAT_TYPES


@dataclass(frozen=True)
class FileTensor:
    type_name: str
    shape: tuple[int, ...]
    rows: Matrix
    """uint8 `[rows, bytes]`. All axes but the last count as rows."""
    column_order: Tensor | None = None
    """Cuts each row into as many equal runs as it has elements, and gives the stored run that belongs in each place."""

    def take_rows(self, index: Tensor | range) -> "FileTensor":
        """Return the matrix of these rows. A range can be taken only from a tensor as the file has it."""
        rows = self.rows[index.start : index.stop] if isinstance(index, range) else _Reordered(self.rows, index)
        return replace(self, shape=(len(index), self.shape[-1]), rows=rows)

    def unbind(self) -> list["FileTensor"]:
        """Return each expert's matrix."""
        experts, outputs, _ = self.shape
        return [self.take_rows(range(expert * outputs, (expert + 1) * outputs)) for expert in range(experts)]

    def interleave(self, other: "FileTensor") -> "FileTensor":
        """Return the matrix whose even rows are this one's, and whose odd rows are those of `other`."""
        if (self.type_name, self.shape) != (other.type_name, other.shape):
            kinds = " and ".join(f"{part.type_name} {list(part.shape)}" for part in (self, other))
            raise ValueError(f"The gate and up matrices of an expert must be alike, but they are {kinds}")
        return replace(self, shape=(2 * self.shape[0], self.shape[1]), rows=_Interleaved(self.rows, other.rows))

    def lazy(self, dtype: torch.dtype) -> LazyMatrix:
        return LazyMatrix(_FloatMatrix(self) if self.type_name in FLOAT_TYPES else _BlockMatrix(self), dtype)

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
        assert isinstance(rows, Tensor)
        self._rows, self._index, self.shape = rows, index, (len(index), rows.shape[1])

    def __getitem__(self, rows: slice) -> Tensor:
        return self._rows.index_select(0, self._index[rows])


class _Interleaved:
    def __init__(self, even: Matrix, odd: Matrix) -> None:
        self._halves, self.shape = (even, odd), (2 * even.shape[0], even.shape[1])

    def __getitem__(self, rows: slice) -> Tensor:
        pairs = torch.stack([half[rows.start // 2 : (rows.stop + 1) // 2] for half in self._halves], 1)
        return pairs.flatten(0, 1)[rows.start % 2 :][: rows.stop - rows.start]
