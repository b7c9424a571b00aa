"""torch's products and lookups on a weight handle, done by our kernels. This is all that the linear tier changes.

A rule returns None if its call is not of the kind that it serves. torch's own function then gets the unpacked weight.
A result has the weight's dtype, whatever autocast says.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ...batching.packing import integers
from ...batching.step import check_range
from ...layers.vocabulary import Gathered
from ...ops.checks import FLOATS
from ...ops.plan.projection import Projection
from ...system import budget

aten = torch.ops.aten
_SLICING = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)
_PLAIN = (Tensor, torch.nn.Parameter)


class Rows(Protocol):
    """A `Projection`, or what calibration puts in its place."""

    inputs: int
    outputs: int
    device: torch.device

    def __call__(
        self, x: Tensor, dtype: torch.dtype, bias: Tensor | None = None, packed_bias: bool = False
    ) -> Tensor: ...

    def gather(self, rows: Tensor) -> Tensor: ...


class Operand(NamedTuple):
    """A handle as the kernels see it: an `[outputs, inputs]` matrix, or if `stacked` one for each expert."""

    matrices: Sequence[Rows]
    dtype: torch.dtype
    stacked: bool = False
    transposed: bool = False
    """Whether the handle's last two axes are swapped."""

    def viewed(self, func: Any, arguments: Sequence[Any]) -> "Operand | None":
        """Return the operand of a view of the handle, or None if the view does not consist of whole matrices."""
        axes = 2 + self.stacked
        first = self.matrices[0] if self.matrices else None
        shape = [first.outputs, first.inputs][:: -1 if self.transposed else 1] if first else []
        if func in (aten.detach.default, aten.alias.default):
            return self
        # For an input that is not contiguous, torch's `linear` repeats the matrix, and calls `bmm`.
        if func in (aten.expand.default, aten.view.default) and len(arguments[0]) == 3 and arguments[0][1:] == shape:
            count = arguments[0][0]
            if self.stacked:
                return self if count == len(self.matrices) else None
            return self._replace(matrices=[*self.matrices] * count, stacked=True) if count > 0 else None
        if func is aten.select.int and self.stacked and arguments[0] % axes == 0:
            return self._replace(matrices=[self.matrices[arguments[1]]], stacked=False)
        swaps = func is aten.t.default
        swaps |= func is aten.transpose.int and {axis % axes for axis in arguments} == {axes - 2, axes - 1}
        swaps |= func is aten.permute.default and [axis % axes for axis in arguments[0][-2:]] == [axes - 1, axes - 2]
        return self._replace(transposed=not self.transposed) if swaps else None

    def sliced(self, func: Any, view: Tensor) -> "Operand | None":
        """Return the operand of a run of whole rows, such as `nn.MultiheadAttention` takes for cross-attention, or None
        for any other view. `view` is the result of `func` on a contiguous meta tensor of the handle's shape."""
        if func not in _SLICING or self.stacked or self.transposed:
            return None
        if not isinstance(matrix := self.matrices[0], Projection):
            return None
        if not view.numel() or view.shape[1] != matrix.inputs or not view.is_contiguous():
            return None
        start = int(view.storage_offset()) // matrix.inputs
        return self._replace(matrices=[matrix.part(range(start, start + len(view)))])

    def chosen(self, indices: Sequence[Any]) -> "Operand | None":
        """Return the operand of `handle[indices]`, or None unless the indices are one list of experts."""
        experts = indices[0] if len(indices) == 1 else None
        if not self.stacked or type(experts) is not Tensor or experts.dim() != 1 or experts.dtype != torch.int64:
            return None
        return self._replace(matrices=[self.matrices[expert] for expert in experts.tolist()])


def _operand(weight: Any, stacked: bool, transposed: bool) -> Operand | None:
    found = getattr(weight, "operand", None)
    return found if found is not None and found.stacked == stacked and found.transposed == transposed else None


def _is_supported_input(x: Any) -> bool:
    """Tell whether our kernels take this input. One that needs a gradient is left to autograd, below which the call
    comes here again."""
    plain = type(x) in _PLAIN and x.dtype in FLOATS and x.layout is torch.strided and not x.is_nested
    return plain and not (torch.is_grad_enabled() and x.requires_grad)


def _linear(input: Any, weight: Any, bias: Any = None, transposed: bool = False) -> Tensor | None:
    operand = _operand(weight, False, transposed)
    if operand is None or not _is_supported_input(input):
        return None
    matrix = operand.matrices[0]
    if bias is None or (_is_supported_input(bias) and bias.shape == (matrix.outputs,) and bias.device == matrix.device):
        return matrix(input, operand.dtype, bias)
    is_packed_bias = getattr(bias, "bias_of", None) is matrix
    return matrix(input, operand.dtype, packed_bias=True) if is_packed_bias else None


def _addmm(input: Any, mat1: Any, mat2: Any, *others: Any, **options: Any) -> Tensor | None:
    return None if others or options or mat1.ndim != 2 else _linear(mat1, mat2, input, True)


def _matmul(input: Any, other: Any, **options: Any) -> Tensor | None:
    if options:
        return None
    if _is_supported_input(other) and other.dim() >= 2 and (result := _linear(other.mT, input)) is not None:
        return result.mT.contiguous()
    return _linear(input, other, None, True)


def _bmm(input: Any, mat2: Any) -> Tensor | None:
    left, right = _operand(input, True, False), _operand(mat2, True, True)
    operand, x = (left, mat2) if left else (right, input)
    if operand is None or not _is_supported_input(x) or x.dim() != 3 or not 0 < len(x) == len(operand.matrices):
        return None
    x, first = x.mT if left else x, operand.matrices[0]
    if all(matrix is first for matrix in operand.matrices):
        result = first(x, operand.dtype)
    else:
        result = torch.stack([matrix(rows, operand.dtype) for matrix, rows in zip(operand.matrices, x, strict=True)])
    return result.mT.contiguous() if left else result


def _grouped_mm(x: Any, mat2: Any, offs: Any = None, *others: Any, **options: Any) -> Tensor | None:
    """Multiply rows by their experts. `offs` has the end of each expert's rows. As in torch, the results for rows past
    the last end are undefined."""
    operand = _operand(mat2, True, True)
    if (
        operand is None
        or not _is_supported_input(x)
        or x.dim() != 2
        or offs is None
        or len(offs) != len(operand.matrices)
    ):
        return None
    if any(value is not None for value in (*others, *options.values())):
        return None
    result = x.new_zeros(len(x), operand.matrices[0].outputs, dtype=operand.dtype)
    for matrix, (start, stop) in zip(operand.matrices, pairwise([0, *offs.tolist()]), strict=True):
        if start < stop:
            result[start:stop] = matrix(x[start:stop], operand.dtype)
    return result


def _embedding(input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any) -> Any:
    operand = _operand(weight, False, False)
    if operand is None or max_norm is not None or type(input) is not Tensor:
        return None
    table = operand.matrices[0]
    with table.call() if isinstance(table, Gathered) else nullcontext():
        check_range("input_ids", integers("input_ids", input), table.outputs, "tokens in its vocabulary")
        budget.require(4 * input.numel() * table.inputs, table.device, f"{input.numel():,} tokens")
        rows = table.gather(input.flatten().to(table.device, torch.int64))
    return rows.to(operand.dtype).view(*input.shape, table.inputs)


Rule = Callable[..., Tensor | None]
FUNCTIONS: dict[Any, Rule] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
}
"""The rules for `__torch_function__`, which catches a call soonest and is quickest."""
OPERATORS: dict[Any, Rule] = {
    aten.linear.default: _linear,
    aten.embedding.default: lambda weight, indices, *_, **__: _embedding(indices, weight),
    aten.addmm.default: _addmm,
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
}
"""The rules for `__torch_dispatch__`, which catches an operator below autograd, however it was called."""
