"""A matrix product with its norm before it, and its bias, activation, gate and residual after it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from ...build import cpu_recipe
from ...config import Activation
from ...runtime.plan import GRAPH_ROWS, submit_python
from ...runtime.step import Step
from ...weights.packed import Weight, rotate
from ..base import BaseOp
from .base import check_rows

# In the order of the enum in params/linear.h.
_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


@dataclass(frozen=True)
class Norm:
    """A LayerNorm, or if not `centred` an RMSNorm, with fp32 `[width]` parameters."""

    centred: bool
    gain: torch.Tensor | None
    shift: torch.Tensor | None
    epsilon: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.centred:
            return F.layer_norm(x, x.shape[-1:], self.gain, self.shift, self.epsilon)
        normed = F.rms_norm(x, x.shape[-1:], self.gain, self.epsilon)
        return normed if self.shift is None else normed + self.shift


class LinearOp(BaseOp):
    name = "linear"

    def forward(
        self,
        x: torch.Tensor,
        weight: Weight,
        out: torch.Tensor,
        *,
        step: Step | None = None,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: torch.Tensor | None = None,
    ) -> None:
        """`out = activation(norm(x) W' + bias) + residual`, on fp32 rows: all of them, or the step's."""
        check_rows(weight.data.device, len(x), x=(x, weight.inputs), out=(out, weight.outputs))
        check_rows(x.device, len(x), residual=(residual, weight.outputs))
        if self._backend(x.device) == "torch":

            def run() -> None:
                given, added, target = x, residual, out
                if step is not None and step.count < x.shape[0]:  # Even a slice is a noticeable part of a decode step.
                    given, target = x[: step.count], out[: step.count]
                    added = None if residual is None else residual[: step.count]
                result = reference(given if norm is None else norm(given), weight, activation)
                if added is None:
                    target.copy_(result)
                else:
                    torch.add(result, added, out=target)

            submit_python(run)
            return
        fields = dict(
            step=step and step.header,
            rows=len(x),
            inputs=weight.inputs,
            outputs=weight.outputs,
            x=x,
            out=out,
            residual=residual,
            norm=0 if norm is None else 1 if norm.centred else 2,
            gain=norm and norm.gain,
            shift=norm and norm.shift,
            epsilon=0.0 if norm is None else norm.epsilon,
            weight=weight.data,
            bias=weight.bias,
            scales=weight.scales,
            columns=weight.columns,
            mean=weight.mean,
            activation=list(_ACTIVATIONS).index(activation),
            gated=weight.gated,
            exact=weight.exact,
        )
        if self._backend(x.device) == "cuda" and not _suits_gemv(len(x), weight):
            fixed = step is None or len(x) <= GRAPH_ROWS
            submit_python(partial(self._through_cublas, weight, None if fixed else step, fields), capturable=fixed)
        else:
            self._launch("linear", weight.data.dtype, x.device, len(x) * weight.data.numel(), **fields)

    def _through_cublas(self, weight: Weight, step: Step | None, fields: dict[str, Any]) -> None:
        """With no `step`, cuBLAS also multiplies rows that are not in use. Rows do not mix, so they do no harm."""
        rows, device = fields["rows"] if step is None else step.count, weight.data.device
        staged = torch.empty(rows, weight.data.shape[1], dtype=_operand_dtype(weight), device=device)
        common = None if weight.mean is None else torch.empty(rows, dtype=torch.float32, device=device)
        fields = fields | {"rows": rows, "common": common}
        self._launch("linear_prologue", weight.data.dtype, device, **fields, staged=staged)
        self._launch("linear_epilogue", torch.float32, device, **fields, staged=_narrow_product(staged, weight))


def _suits_gemv(rows: int, weight: Weight) -> bool:
    """The CUDA kernel takes 1 or 4 rows at a time. Past a few tiles the tensor cores win; int8 stays longer, because
    cuBLAS needs it widened first."""
    return rows <= (8 if weight.scales is None else 16)


def _operand_dtype(weight: Weight) -> torch.dtype:
    return weight.data.dtype if weight.scales is None else torch.bfloat16  # It holds every int8 value.


def _sums_in_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `torch.mm` takes these operands with an fp32 `out_dtype`."""
    if device.type != "cuda":
        return False
    if dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation


def _narrow_product(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """`x`, in the operand dtype, times the stored rows. The sums are fp32, and are not rounded."""
    if not _sums_in_fp32(x.dtype, x.device):
        x = x.float()

    def times(matrix: torch.Tensor) -> torch.Tensor:
        matrix = matrix[:, : x.shape[1]].to(x.dtype).T
        return x @ matrix if x.dtype == torch.float32 else torch.mm(x, matrix, out_dtype=torch.float32)

    parts = [weight.data] if weight.data.dtype == x.dtype else [weight.data[rows] for rows in weight.chunks()]
    return times(parts[0]) if len(parts) == 1 else torch.cat([times(part) for part in parts], 1)


def reference(x: torch.Tensor, weight: Weight, activation: Activation) -> torch.Tensor:
    if weight.scales is None:
        result = _product(x, weight)
    else:
        result = _product(rotate(x if weight.columns is None else x * weight.columns), weight).mul_(weight.scales)
        if weight.mean is not None:
            result.addr_(x @ weight.mean, (weight.scales > 0).float())
    if weight.bias is not None:
        result += weight.bias
    if weight.in_panels:
        result = weight.in_layer_order(result)
    if not weight.gated:
        return _ACTIVATIONS[activation](result)
    gate, up = result.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up


def _product(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """fp32 `x` times the stored values. Where it pays, `x` is narrowed; else they are widened a chunk at a time."""
    if x.is_cuda:
        return _narrow_product(x.to(_operand_dtype(weight)), weight)
    if not weight.in_panels:
        matrix = weight.data if weight.data.shape[1] == x.shape[1] else weight.data[:, : x.shape[1]]
        if matrix.dtype == torch.float32:
            return F.linear(x, matrix)
        if x.is_cpu and 0 < x.shape[0] <= _narrow_rows(matrix.dtype):
            if matrix.dtype == torch.int8:
                return torch._weight_int8pack_mm(x.bfloat16(), matrix, _ones(matrix.shape[0])).float()
            result = F.linear(x.to(matrix.dtype), matrix).float()
            if matrix.dtype != torch.float16 or math.isfinite(result.sum()):  # fp16 may have overflowed.
                return result
    return torch.cat([F.linear(x, weight.stored(rows)[:, : x.shape[1]].float()) for rows in weight.chunks()], 1)


@cache
def _narrow_rows(dtype: torch.dtype) -> float:
    """Up to this many rows, torch's CPU product in the stored format beats widening the matrix."""
    if dtype == torch.int8:
        return 64
    return math.inf if ("avx512_bf16" if dtype == torch.bfloat16 else "avx512_fp16") in cpu_recipe.features() else 8


@cache
def _ones(count: int) -> torch.Tensor:
    """torch takes an int8 matrix's scales in bf16, which would round ours."""
    return torch.ones(count, dtype=torch.bfloat16, device="cpu")
