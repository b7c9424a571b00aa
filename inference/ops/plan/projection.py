"""`F.linear` on some rows of a packed matrix, for tensors of any shape and dtype. It runs at once, never in a plan."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...cached import cached_property
from ...system import budget, huge_pages
from ...weights.packed import PackedWeight
from ...weights.selection import Selection
from .linear import Gemm, LinearOp, torch_linear

_MAX_CHUNK_ELEMENTS = 1 << 25  # Outputs that need an fp32 temporary are computed in chunks of this many elements.
_SMALL_OUTPUT = 1 << 20  # An output up to this size needs no free-memory check, and would not fill a huge page.
_MAX_KEPT_PARTS = 8  # A model may cut its matrix elsewhere at every call.
_FP32 = torch.float32


class GateUpCache:
    """Shares one product between a gate and an up projection, whose rows are interleaved in each panel and cannot be
    multiplied separately. The first to be called leaves the product here; the second takes it if its input is equal."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Tensor]] = []

    def multiply(self, x: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        pending, self._pending = self._pending, []
        if pending and pending[0][0].shape == x.shape and torch.equal(pending[0][0], x):
            return pending[0][1]
        result = multiply(x)
        self._pending = [(x.clone(), result)]
        return result


class Projection:
    def __init__(
        self,
        weight: PackedWeight,
        op: LinearOp,
        outputs: int | None = None,
        rows: Callable[[], Tensor] | None = None,
        neighbours: GateUpCache | None = None,
    ) -> None:
        """Cover all of the weight's rows by default, or else `outputs` rows, which `rows()` lists on first use."""
        self.weight, self.inputs, self.outputs = weight, weight.inputs, outputs or weight.layout.rows
        self._op, self._rows, self._neighbours, self.device = op, rows, neighbours, weight.data.device
        self._parts: dict[range, Projection] = {}

    def part(self, rows: range) -> "Projection":
        """Return the projection on some of these rows. It is kept, since preparing one takes longer than a product."""
        if (part := self._parts.get(rows)) is None:
            own = torch.arange(self.outputs, device="cpu") if self._rows is None else self._rows()
            part = Projection(self.weight, self._op, len(rows), own[rows.start : rows.stop].clone)
            if len(self._parts) < _MAX_KEPT_PARTS:
                self._parts[rows] = part
        return part

    def unpack(self, dtype: torch.dtype) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self._selection.unpack(dtype)

    def gather(self, rows: Tensor) -> Tensor:
        """Return these rows as fp32 `[n, inputs]`. The caller must check that they are in range."""
        with torch.autocast(self.device.type, enabled=False):
            return self.weight.gather(rows if self._rows is None else self._rows().to(rows.device)[rows])

    def __call__(self, x: Tensor, dtype: torch.dtype, bias: Tensor | None = None, packed_bias: bool = False) -> Tensor:
        """Map `[..., inputs]` to a new `[..., outputs]` of `dtype`. Add `bias`, or the packed one if `packed_bias`."""
        shape = x.shape
        if not shape or shape[-1] != self.inputs or x.device != self.device:
            raise ValueError(
                f"This layer takes {self.inputs} features on {self.device}, not {list(shape)} on {x.device}"
            )
        count, direct = x.numel() // self.inputs, self._direct_product
        # The fast path for a decode step, where every line of Python costs a cache miss.
        bias_ok = (
            not packed_bias if bias is None else self._fills_panels and bias.dtype is _FP32 and bias.is_contiguous()
        )
        if (
            direct
            and bias_ok
            and x.dtype is dtype is _FP32
            and count * self.outputs <= _SMALL_OUTPUT
            and x.is_contiguous()
        ):
            direct(count, x, bias, out := x.new_empty(*shape[:-1], self.outputs))
            return out
        dense = None if packed_bias else self._dense_matrix
        if dense is not None and x.dtype is dtype is dense.dtype and not torch._C._is_any_autocast_enabled():
            return torch_linear(x, dense, bias if bias is None else bias.to(dtype))
        if count * self.outputs > _SMALL_OUTPUT:
            budget.require(
                count * self.outputs * dtype.itemsize, self.device, f"{count:,} x {self.outputs:,} logits or features"
            )
            in_place = dtype is _FP32 and self._is_one_piece and not self._op.uses_cublas(self.weight, count)
            if count * self.outputs > _MAX_CHUNK_ELEMENTS and not in_place:
                return self._in_chunks(x, dtype, bias, packed_bias)
        result = self._multiply_fp32(x, bias, packed_bias)
        return result if dtype is _FP32 else result.to(dtype)

    def _in_chunks(self, x: Tensor, dtype: torch.dtype, bias: Tensor | None, packed_bias: bool) -> Tensor:
        result = huge_pages.empty((*x.shape[:-1], self.outputs), dtype, self.device)
        chunk_rows = max(_MAX_CHUNK_ELEMENTS // self.outputs // 64, 1) * 64
        parts = x.reshape(-1, self.inputs).split(chunk_rows), result.view(-1, self.outputs).split(chunk_rows)
        for rows, out in zip(*parts, strict=True):
            out.copy_(self._multiply_fp32(rows, bias, packed_bias))
        return result

    def _multiply_fp32(self, x: Tensor, bias: Tensor | None, packed_bias: bool) -> Tensor:
        x = (x if x.dtype is _FP32 else x.float()).contiguous()
        if self._is_one_piece:
            piece, product = self._products[0]
            if bias is None or packed_bias:
                return _run(piece, product, x, piece.bias if packed_bias else None)
            if self._fills_panels:
                return _run(piece, product, x, (bias if bias.dtype is _FP32 else bias.float()).contiguous())

        def multiply(x: Tensor) -> Tensor:
            results = [_run(part, product, x, part.bias if packed_bias else None) for part, product in self._products]
            return results[0] if len(results) == 1 else torch.cat(results, -1)

        rows, (piece, _) = self._selection.rows, self._products[0]
        if self._neighbours is not None and (packed_bias or piece.bias is None) and not self._is_one_piece:
            result = self._neighbours.multiply(x, multiply)
        else:
            result = multiply(x)
        if rows is not None:
            result = result[..., rows].contiguous() if isinstance(rows, slice) else result.index_select(-1, rows)
        return result if bias is None or packed_bias else result.add_(bias)

    @cached_property
    def _selection(self) -> Selection:
        with torch.inference_mode(False):
            return Selection.of(self.weight, self._rows() if self._rows else torch.arange(self.outputs, device="cpu"))

    @cached_property
    def _products(self) -> list[tuple[PackedWeight, Gemm]]:
        return [(piece, self._op.prepare(piece)) for piece in self._selection.pieces]

    @cached_property
    def _is_one_piece(self) -> bool:
        return len(self._selection.pieces) == 1 and self._selection.rows is None

    @cached_property
    def _direct_product(self) -> Gemm | None:
        return self._products[0][1] if self._is_one_piece and self._dense_matrix is None else None

    @cached_property
    def _fills_panels(self) -> bool:
        """Whether the rows fill their panels exactly. The kernel reads the bias a full panel at a time."""
        return self.outputs == self._selection.pieces[0].layout.stored_rows

    @cached_property
    def _dense_matrix(self) -> Tensor | None:
        """The rows as a dense matrix, if they are stored as one. Outside a plan, torch's matmul has less overhead."""
        weight = self.weight
        if weight.layout.panels or weight.format.quantized or not self._is_one_piece:
            return None
        return self._selection.pieces[0].data[:, : self.inputs]


def _run(piece: PackedWeight, product: Gemm, x: Tensor, bias: Tensor | None) -> Tensor:
    out = huge_pages.on_huge_pages(x.new_empty(*x.shape[:-1], piece.outputs))
    product(x.numel() // piece.inputs, x, bias, out)
    return out
