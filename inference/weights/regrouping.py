"""Moves the codes of a matrix that is already quantized into groupwise formats, without changing its weights.

A matrix of ours may stack several of the checkpoint's, such as Q, K and V, and their types may differ. If they follow
one another, each keeps a format of its own. If they are interleaved, as a gate and an up projection or experts are,
they share the smallest format that holds them all.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .formats import WeightFormat
from .groupwise import VARIANTS, GroupwiseFormat
from .layout import Matrix
from .packed import MixedWeight, PackedWeight, Packer
from .prequantized import Groups, QuantizedMatrix, Scheme, round_to_8_bits
from .quantized import INT8
from .source import Run, Stacked

_MAX_PIECES = 4  # Each piece is a launch of its own.
_ROUNDED_AGAIN = (
    "Some matrices cannot keep their codes, and are rounded to int8, which may take more memory than their file: their "
    "experts each reorder the inputs (desc_act), or mp_size cuts through their groups. print(engine) lists them."
)
_FLOAT = Scheme("float", 8, 32)


class Piece(NamedTuple):
    """Consecutive rows of a matrix, and the format that they get."""

    runs: Sequence[Run]
    format: WeightFormat


def is_quantized(matrix: Matrix) -> bool:
    """Return whether any rows of `matrix` have codes that a groupwise format could keep."""
    return any(isinstance(part, QuantizedMatrix) for part, _ in _runs(matrix))


def choose_pieces(matrix: Matrix, columns: range | None, floating: WeightFormat, can_split: bool) -> list[Piece]:
    """Choose the formats for `matrix`, or for a shard of its `columns`. Rows that are not quantized get `floating`.

    A piece gets `INT8`, which rounds its weights again, if no groupwise format can hold it: if the shard begins inside
    a group, or if the inputs are reordered and then sharded, or reordered differently for its parts."""

    def piece(runs: Sequence[Run]) -> Piece:
        return Piece(runs, _format_for([part for part, _ in runs], columns) or floating)

    def kind(run: Run) -> object:
        order = getattr(run[0], "order", None)
        return piece([run]).format, order is None or order.tolist()

    runs = list(_runs(matrix))
    pieces = [piece(list(alike)) for _, alike in groupby(runs, kind)] if can_split else []
    return pieces if 0 < len(pieces) <= _MAX_PIECES else [piece(runs)]


def pack_pieces(pieces: Sequence[Piece], columns: range | None, packer: Packer, gated: bool) -> PackedWeight:
    packed = [_pack_piece(piece, columns, packer, gated) for piece in pieces]
    return packed[0] if len(packed) == 1 else MixedWeight.of(packed)


def _pack_piece(piece: Piece, columns: range | None, packer: Packer, gated: bool) -> PackedWeight:
    runs, format = piece
    parts = [_quantized(part) for part, _ in runs]
    if isinstance(format, GroupwiseFormat):
        columns = columns or range(parts[0].shape[1])
        encoded = [(_Encoded(part, format, columns), rows) for part, (_, rows) in zip(parts, runs, strict=True)]
        weight = packer.pack_encoded(Stacked(encoded), format, len(columns), gated, parts[0].order)
    else:
        if format is INT8 and any(isinstance(part, QuantizedMatrix) for part, _ in runs):
            warnings.warn(_ROUNDED_AGAIN, stacklevel=1)
        weight = packer.pack(Stacked(runs, columns), format, gated)
    return replace(weight, source_type="+".join(dict.fromkeys(part.scheme.name for part in parts)))


def _format_for(matrices: Sequence[Matrix], columns: range | None) -> WeightFormat | None:
    if not any(isinstance(matrix, QuantizedMatrix) for matrix in matrices):
        was_int8 = any(isinstance(matrix, PackedWeight) and matrix.format.quantized for matrix in matrices)
        return INT8 if was_int8 else None
    parts, first_column = list(map(_quantized, matrices)), 0 if columns is None else columns.start
    order, inputs = parts[0].order, parts[0].shape[1]
    if any(not _same_order(part.order, order) for part in parts) or (order is not None and columns is not None):
        return INT8
    schemes = {part.scheme for part in parts}
    fitting = (
        format
        for format in VARIANTS
        if first_column % format.scheme.group == 0 and all(format.holds(scheme, inputs) for scheme in schemes)
    )
    return next(fitting, INT8)


def _runs(matrix: Matrix, rows: range | None = None) -> Iterator[Run]:
    """Yield these `rows` of `matrix` as runs of the matrices that it stacks, however deep."""
    rows = range(matrix.shape[0]) if rows is None else rows
    if isinstance(matrix, MixedWeight):
        matrix = Stacked([(piece, range(piece.outputs)) for piece in matrix.pieces])
    if isinstance(matrix, Stacked):
        for run in matrix.runs_of(rows):
            yield from _runs(*run)
    elif isinstance(matrix, PackedWeight) and isinstance(matrix.format, GroupwiseFormat):
        yield _Packed(matrix, matrix.format), rows
    else:
        yield matrix, rows


def _quantized(matrix: Matrix) -> QuantizedMatrix:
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
    """A floating-point matrix that is interleaved with quantized ones."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(_FLOAT, (matrix.shape[0], matrix.shape[1]))
        self._matrix = matrix

    def groups(self, rows: slice) -> Groups:
        return round_to_8_bits(self._matrix[rows], self.scheme.group)


class _Packed(QuantizedMatrix):
    """A matrix of a packed folder, which is read again to be sharded."""

    def __init__(self, weight: PackedWeight, format: GroupwiseFormat) -> None:
        super().__init__(replace(format.scheme, name=weight.source_type), weight.shape, weight.parts.get("order"))
        self._weight, self._format = weight, format

    def groups(self, rows: slice) -> Groups:
        weight = self._weight
        stored = weight.layout.stored_index(torch.arange(rows.start, rows.stop, device=weight.data.device))
        codes, *terms = self._format.decode_groups(weight.codes(stored))
        row_scales = weight.parts["scales"][stored, None]
        return Groups(codes, *(term * row_scales for term in terms if term is not None))
