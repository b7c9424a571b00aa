"""Moves the codes of a matrix that is already quantized into a groupwise format, without changing its weights.

A matrix of ours may stack several of the checkpoint's, such as Q, K and V. It takes the smallest format that holds them
all.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .formats import WeightFormat
from .groupwise import VARIANTS, GroupwiseFormat
from .layout import Matrix
from .packed import PackedWeight, Packer
from .prequantized import Groups, QuantizedMatrix, Scheme, round_to_8_bits
from .quantized import INT8
from .source import Stacked


def format_for(matrix: Matrix, columns: range | None = None) -> WeightFormat | None:
    """Return the format for some `columns` of `matrix`, or None if no part of it is quantized.

    The result is `INT8`, which rounds the weights again, if no groupwise format can hold them: if a shard begins inside
    a group, or if the inputs are reordered and then sharded, or reordered differently for each part."""
    if all(isinstance(part, _Rounded) for part in _parts(matrix)):
        return None
    parts, first_column = list(_parts(matrix)), 0 if columns is None else columns.start
    order = parts[0].order
    if any(not _same_order(part.order, order) for part in parts) or (order is not None and columns is not None):
        return INT8
    schemes = {part.scheme for part in parts}
    fitting = (
        format
        for format in VARIANTS
        if first_column % format.scheme.group == 0 and all(format.holds(scheme, matrix.shape[1]) for scheme in schemes)
    )
    return next(fitting, INT8)


def scheme_names(matrix: Matrix) -> list[str]:
    """Return the names that the checkpoint has for the parts of `matrix`."""
    return list(dict.fromkeys(part.scheme.name for part in _parts(matrix)))


def regroup(matrix: Matrix, format: GroupwiseFormat, packer: Packer, gated: bool, columns: range) -> PackedWeight:
    """Pack some `columns` of `matrix` in the format that `format_for` gave."""
    order = next(_parts(matrix)).order
    return packer.pack_encoded(_encoded(matrix, format, columns), format, len(columns), gated, order)


def _encoded(matrix: Matrix, format: GroupwiseFormat, columns: range) -> Matrix:
    if isinstance(matrix, Stacked):
        return matrix.map(lambda part: _encoded(part, format, columns))
    return _Encoded(_quantized(matrix), format, columns)


def _parts(matrix: Matrix) -> Iterator[QuantizedMatrix]:
    if isinstance(matrix, Stacked):
        for part in matrix.parts:
            yield from _parts(part)
    else:
        yield _quantized(matrix)


def _quantized(matrix: Matrix) -> QuantizedMatrix:
    if isinstance(matrix, PackedWeight) and isinstance(matrix.format, GroupwiseFormat):
        return _Packed(matrix, matrix.format)
    return matrix if isinstance(matrix, QuantizedMatrix) else _Rounded(matrix)


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and torch.equal(first, second))


@dataclass(frozen=True)
class _Encoded:
    """A `Matrix` of bytes. Each row has its bytes in `format`, and then the four of its scale."""

    source: QuantizedMatrix
    format: GroupwiseFormat
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape[0], self.format.row_size(len(self.columns)) + 4

    def __getitem__(self, rows: slice) -> Tensor:
        stored, scales = self.format.encode_groups(self.source.groups(rows), self.source.scheme, self.columns)
        return torch.cat([stored, scales[:, None].view(torch.uint8)], 1)


class _Rounded(QuantizedMatrix):
    """A floating-point matrix that is stacked with quantized ones."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(Scheme("float", 8, 32), (matrix.shape[0], matrix.shape[1]))
        self._matrix = matrix

    def groups(self, rows: slice) -> Groups:
        return round_to_8_bits(self._matrix[rows], self.scheme.group)


class _Packed(QuantizedMatrix):
    """A matrix of a packed folder, which is read again to be sharded."""

    def __init__(self, weight: PackedWeight, format: GroupwiseFormat) -> None:
        super().__init__(format.scheme, weight.shape, weight.parts.get("order"))
        self._weight, self._format = weight, format

    def groups(self, rows: slice) -> Groups:
        weight = self._weight
        stored = weight.layout.stored_index(torch.arange(rows.start, rows.stop, device=weight.data.device))
        codes, *terms = self._format.decode_groups(weight.codes(stored))
        row_scales = weight.parts["scales"][stored, None]
        return Groups(codes, *(term * row_scales for term in terms if term is not None))
