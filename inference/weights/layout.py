"""The memory layouts of a matrix's codes: rows or panels.

Rows: `[rows, row size]`, for torch and CUDA. A gated matrix has all its gate rows first, as in the layer.

Panels: `[panels, row size / lane, 32, lane]`, for the CPU kernels, which read a panel of 32 rows front to back.
The last panel is padded with zero rows. A gated panel has 16 gate rows, then the 16 matching up rows.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .formats import WeightFormat

PANEL = 32
_HALF = PANEL // 2
_TRANSPOSED_COLUMNS = 32
_CHUNK = 1 << 18  # Elements converted at a time: they stay in cache, and no full-size temporary is made.


class Matrix(Protocol):
    """A `[rows, inputs]` matrix in the layer's row order, which is read by row slices. A tensor qualifies."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


def row_chunks(rows: int, inputs: int, device: torch.device, threads: int = 1) -> list[slice]:
    """Split `rows` into chunks that each start on a panel boundary and have enough work for `threads` threads."""
    step = max(1, (_CHUNK if device.type == "cpu" else _CHUNK << 6) // inputs // PANEL) * PANEL * threads
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


@dataclass(frozen=True)
class Layout:
    outputs: int
    """The layer's output size. A gated matrix has twice as many rows."""
    inputs: int
    gated: bool
    panels: bool

    @property
    def rows(self) -> int:
        return self.outputs * (1 + self.gated)

    @property
    def stored_rows(self) -> int:
        return self.rows + -self.rows % PANEL if self.panels else self.rows

    def shape(self, format: WeightFormat) -> tuple[int, ...]:
        width = format.row_size(self.inputs)
        if not self.panels:
            return self.rows, width
        return self.stored_rows // PANEL, width // format.lane, PANEL, format.lane

    def chunks(self, device: torch.device, threads: int = 1) -> list[slice]:
        return row_chunks(self.stored_rows, self.inputs, device, threads)

    def stored_order(self, matrix: Matrix, rows: slice) -> Tensor:
        """Return the rows of `matrix` that belong in the chunk `rows` of the stored rows."""
        count = rows.stop - rows.start
        if not (self.gated and self.panels):
            return _pad_rows(_row_major(matrix[rows.start : min(rows.stop, self.rows)]), count)
        start, stop = rows.start // 2, min(rows.stop // 2, self.outputs)
        halves = [_pad_rows(_row_major(matrix[base + start : base + stop]), count // 2) for base in (0, self.outputs)]
        return torch.stack([half.unflatten(0, (-1, _HALF)) for half in halves], 1).flatten(0, 2)

    def layer_order(self, values: Tensor) -> Tensor:
        """Reorder the last axis from stored order to the layer's: drop the padding, and put the gate rows first."""
        if not self.panels:
            return values
        if not self.gated:
            return values[..., : self.outputs]
        halves = values.unflatten(-1, (-1, 2, _HALF)).transpose(-3, -2).flatten(-2)
        return halves[..., : self.outputs].flatten(-2)

    def stored_index(self, rows: Tensor) -> Tensor:
        """Map row indices of the layer to stored row indices."""
        if not (self.gated and self.panels):
            return rows
        half, output = rows // self.outputs, rows % self.outputs
        return output // _HALF * PANEL + half * _HALF + output % _HALF

    def read(self, data: Tensor, format: WeightFormat, rows: slice | Tensor) -> Tensor:
        """Return the `[n, row size]` codes of stored rows, given as a chunk or as indices."""
        if not self.panels:
            return data[rows]
        lanes = _lane_view(data)
        if isinstance(rows, slice):
            lanes = lanes[rows.start // PANEL : rows.stop // PANEL].transpose(1, 2).flatten(0, 1)
        else:
            lanes = lanes[rows // PANEL, :, rows % PANEL]
        return format.from_panel(lanes.contiguous().view(data.dtype))

    def write(self, data: Tensor, format: WeightFormat, rows: slice, codes: Tensor) -> None:
        if not self.panels:
            data[rows] = codes
            return
        panels = _lane_view(data)[rows.start // PANEL : rows.stop // PANEL]
        lanes = format.to_panel(codes).contiguous().view(panels.dtype)
        panels.copy_(lanes.unflatten(0, (-1, PANEL)).transpose(1, 2))


def _lane_view(panels: Tensor) -> Tensor:
    """View the panels as `[panels, lanes, 32]`. Copying whole lanes is several times faster than copying codes."""
    return (panels.view(torch.int32) if panels.shape[3] > 1 else panels)[..., 0]


def _row_major(values: Tensor) -> Tensor:
    """Copy rows of a transposed matrix a few columns at a time. A plain copy touches another page for each value."""
    if values.dim() != 2 or values.stride(1) == 1 or values.shape[1] % _TRANSPOSED_COLUMNS or not values.is_cpu:
        return values
    tiles = values.unflatten(1, (-1, _TRANSPOSED_COLUMNS)).transpose(0, 1).contiguous()
    return tiles.transpose(0, 1).flatten(1)


def _pad_rows(values: Tensor, count: int) -> Tensor:
    missing = count - len(values)
    return torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values
