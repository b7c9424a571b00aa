"""One matrix in its weight format and layout, and packing it a chunk of rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..config import DTYPE_NAMES
from ..runtime.backend import Backend
from ..runtime.plan import submit_native
from ..runtime.target import Target
from ..system import threads
from ..system.huge_pages import Slabs
from .formats import FP32, FP32_AS_BF16, Parts, WeightFormat
from .groupwise import GROUPWISE
from .layout import PANEL, Layout, Matrix, row_chunks

_ENCODED_CHUNKS = 4  # Codes are bytes, so this many chunks take the cache of one chunk of floats.
NO_WEIGHT: dict[str, Any] = dict.fromkeys(["weight", "scales", "columns", "mean"]) | {"variant": 0}
"""The params fields through which a kernel takes a matrix of any format, set for no matrix."""


@dataclass(frozen=True)
class PackedWeight:
    """A matrix in its packed format and layout. It is also a `Matrix` of its decoded fp32 values."""

    format: WeightFormat
    layout: Layout
    data: Tensor
    parts: Parts
    bias: Tensor | None = None
    """The fp32 bias, in the order of the stored rows."""
    source_type: str = ""
    """The type that the matrix had in a quantized checkpoint, such as "Q4_K"."""

    @property
    def outputs(self) -> int:
        return self.layout.outputs

    @property
    def inputs(self) -> int:
        return self.layout.inputs

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.rows, self.layout.inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.data, self.bias, *self.parts.values()) if tensor is not None)

    def ungated(self) -> "PackedWeight":
        """Return a view of the same data whose product has one output for each stored row, with no gate applied."""
        return replace(self, layout=replace(self.layout, outputs=self.layout.stored_rows, gated=False))

    def kernel_fields(self) -> dict[str, Any]:
        parts = {name: self.parts.get(name) for name in NO_WEIGHT}
        return parts | {"weight": self.data, "variant": self.format.variant}

    def widened(self, stored_rows: slice, inputs: int, dtype: torch.dtype) -> Tensor:
        return self.format.widen(self.codes(stored_rows), inputs, dtype)

    def chunks(self) -> list[slice]:
        return self.layout.chunks(self.data.device)

    def codes(self, stored_rows: slice | Tensor) -> Tensor:
        return self.layout.read(self.data, self.format, stored_rows)

    def gather(self, rows: Tensor) -> Tensor:
        """Return these rows of the layer as fp32 `[n, inputs]`."""
        stored = self.layout.stored_index(rows)
        return self.format.decode(self.codes(stored), self.parts, stored, self.inputs)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.gather(torch.arange(rows.start, rows.stop, device=self.data.device))

    def unpack(self, dtype: torch.dtype) -> Tensor:
        """Decode into a new `[rows, inputs]` matrix in the layer's order."""
        matrix = torch.empty(self.layout.stored_rows, self.inputs, dtype=dtype, device=self.data.device)
        for rows in self.chunks():
            matrix[rows] = self.format.decode(self.codes(rows), self.parts, rows, self.inputs)
        return self.layout.layer_order(matrix.T).T.contiguous()

    def with_bias(self, bias: Tensor | None) -> "PackedWeight":
        """Return this weight with `bias` attached. `bias` is fp32, in the layer's order."""
        all_rows = slice(0, self.layout.stored_rows)
        return replace(self, bias=None if bias is None else self.layout.stored_order(bias, all_rows))


@dataclass(frozen=True)
class MixedWeight(PackedWeight):
    """A matrix whose consecutive rows have different formats. Only its pieces have codes, and each is multiplied by
    itself. It is never gated."""

    pieces: tuple[PackedWeight, ...] = ()

    @classmethod
    def of(cls, pieces: Sequence[PackedWeight]) -> "MixedWeight":
        layout = replace(pieces[0].layout, outputs=sum(piece.outputs for piece in pieces))
        placeholder = pieces[0].data.new_zeros(1)  # Callers take a matrix's device from its data.
        return cls(GROUPWISE, layout, placeholder, {}, pieces=tuple(pieces))

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def with_rows(self) -> Iterator[tuple[PackedWeight, slice]]:
        """Yield each piece with its rows of the whole."""
        for piece, stop in zip(self.pieces, accumulate(piece.outputs for piece in self.pieces), strict=True):
            yield piece, slice(stop - piece.outputs, stop)

    def gather(self, rows: Tensor) -> Tensor:
        values = rows.new_empty(len(rows), self.inputs, dtype=torch.float32)
        for piece, own in self.with_rows():
            if (inside := (rows >= own.start) & (rows < own.stop)).any():
                values[inside] = piece.gather(rows[inside] - own.start)
        return values

    def unpack(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([piece.unpack(dtype) for piece in self.pieces])

    def with_bias(self, bias: Tensor | None) -> PackedWeight:
        pieces = tuple(piece.with_bias(None if bias is None else bias[rows]) for piece, rows in self.with_rows())
        return replace(self, bias=super().with_bias(bias).bias, pieces=pieces)


class Packer:
    """Packs matrices on one device: in panels on huge pages, or in rows."""

    def __init__(self, device: torch.device, panels: bool, kernels: Backend | None = None) -> None:
        """If the CPU `kernels` are given, panels are quantized natively instead of in torch."""
        self._device, self._panels, self._kernels, self._slabs = device, panels, kernels, Slabs()

    @classmethod
    def for_target(cls, target: Target) -> "Packer":
        # A tied head is read by both ops, and their torch paths read either layout.
        linear, embedding = target.backend_of("linear"), target.backend_of("embedding")
        return cls(target.device, "cpu" in (linear, embedding), target.kernels() if linear == "cpu" else None)

    def pack(
        self,
        matrix: Matrix,
        format: WeightFormat,
        gated: bool = False,
        mean_centered: bool = False,
        input_sizes: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> PackedWeight:
        """Pack `matrix` in `format`. A quantized matrix is more accurate given `input_sizes`, the root mean square of
        each input, or given `columns`, the column scales from when it was last balanced."""
        layout = Layout(matrix.shape[0] // (1 + gated), matrix.shape[1], gated, self._panels)
        chunks = _Chunks(matrix, self._device)
        if format == FP32 and self._panels and all(map(_holds_only_bf16, chunks)):
            format = FP32_AS_BF16
        input_sizes, columns = (None if part is None else part.to(self._device) for part in (input_sizes, columns))
        parts = format.column_parts(chunks, mean_centered, input_sizes) if columns is None else {"columns": columns}
        for name in format.row_parts:
            parts[name] = torch.empty(layout.stored_rows, dtype=torch.float32, device=self._device)
        weight = PackedWeight(format, layout, self._new(layout, format), parts)
        for rows in layout.chunks(self._device, threads.count() if self._device.type == "cpu" else 1):
            self._encode(weight, rows, layout.stored_order(matrix, rows).to(self._device))
        return weight

    def pack_encoded(
        self, encoded: Matrix, format: WeightFormat, inputs: int, gated: bool, order: Tensor | None = None
    ) -> PackedWeight:
        """Lay out rows that are already in `format`. Each row of `encoded` has its bytes, and then the four of its
        scale. `order` has the input of each column, if they are reordered."""
        layout = Layout(encoded.shape[0] // (1 + gated), inputs, gated, self._panels)
        data = self._new(layout, format)
        parts = {"scales": torch.empty(layout.stored_rows, dtype=torch.float32, device=self._device)}
        for rows in layout.chunks(torch.device("cpu"), _ENCODED_CHUNKS):
            stored = layout.stored_order(encoded, rows).to(self._device)
            layout.write(data, format, rows, stored[:, :-4].view(format.dtype))
            parts["scales"][rows] = stored[:, -4:].flatten().view(torch.float32)
        if order is not None:
            parts["order"] = order.to(self._device, torch.int32, copy=True)
        return PackedWeight(format, layout, data, parts)

    def adopt(self, weight: PackedWeight) -> PackedWeight:
        """Return `weight` in this packer's layout and on its device, without a bias. Share its memory if both match."""
        if isinstance(weight, MixedWeight):
            return MixedWeight.of([self.adopt(piece) for piece in weight.pieces])
        old, format = weight.layout, weight.format
        if old.panels == self._panels and weight.data.device == self._device:
            return replace(weight, bias=None)
        if format.exact:  # Only panels are stored as bf16.
            return self.pack(weight, FP32, old.gated)
        layout = replace(old, panels=self._panels)
        data, parts = self._new(layout, format), {name: part.to(self._device) for name, part in weight.parts.items()}
        for rows in layout.chunks(self._device):
            layout.write(data, format, rows, layout.stored_order(_Codes(weight), rows).to(self._device))
        for name in format.row_parts:
            parts[name] = layout.stored_order(old.layer_order(parts[name]), slice(0, layout.stored_rows))
        return PackedWeight(format, layout, data, parts, source_type=weight.source_type)

    def _new(self, layout: Layout, format: WeightFormat) -> Tensor:
        if self._panels:
            return self._slabs.take(layout.shape(format), format.dtype)
        return torch.empty(layout.shape(format), dtype=format.dtype, device=self._device)

    def _encode(self, weight: PackedWeight, rows: slice, values: Tensor) -> None:
        format = weight.format
        if self._kernels is None or not format.quantized:
            codes, row_parts = format.encode(values, weight.parts)
            weight.layout.write(weight.data, format, rows, codes)
            for name, part in row_parts.items():
                weight.parts[name][rows] = part
            return
        x = (values if values.dtype in DTYPE_NAMES else values.float()).contiguous()
        fields = weight.kernel_fields() | {name: weight.parts[name][rows] for name in format.row_parts}
        fields |= {"weight": weight.data[rows.start // PANEL :], "x": x}
        del fields["variant"]
        kernel = f"quantize_{format.kernel}_{DTYPE_NAMES[x.dtype]}"
        submit_native(self._kernels, self._device, kernel, {**fields, "rows": len(x), "inputs": x.shape[1]}, x.numel())


class _Chunks:
    def __init__(self, matrix: Matrix, device: torch.device) -> None:
        self.rows, self._matrix, self._device = matrix.shape[0], matrix, device
        self._slices = row_chunks(self.rows, matrix.shape[1], device)

    def __len__(self) -> int:
        return len(self._slices)

    def __iter__(self) -> Iterator[Tensor]:
        return (self._matrix[rows].to(self._device) for rows in self._slices)


@dataclass(frozen=True)
class _Codes:
    """A packed weight's codes, as a `Matrix`."""

    weight: PackedWeight

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    def __getitem__(self, rows: slice) -> Tensor:
        index = torch.arange(rows.start, rows.stop, device=self.weight.data.device)
        return self.weight.codes(self.weight.layout.stored_index(index))


def _holds_only_bf16(values: Tensor) -> bool:
    """Return whether bf16 holds every value exactly. Most recent checkpoints were saved in bf16, however loaded."""
    return values.dtype == torch.bfloat16 or torch.equal(values, values.bfloat16().to(values.dtype))
