"""A matrix product with its norm before it, and its bias, activation, gate and residual after it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from ...build import cpu_recipe
from ...config import Activation
from ...runtime import abi
from ...runtime.plan import GRAPH_ROWS, bind, submit_python
from ...runtime.step import Step
from ...weights.formats import BLOCK
from ...weights.packed import PackedWeight
from ...weights.quantized import INT4, SPLIT_INT8
from .base import PlanOp, check_rows
from .norm import Norm, norm_fields

Product = Callable[[int, torch.Tensor, torch.Tensor | None, torch.Tensor], None]
"""Of the rows' count, `x`, a bias in the stored rows' order, and `out`. All are contiguous fp32, and unchecked."""

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class LinearOp(PlanOp):
    name = "linear"

    def forward(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        out: torch.Tensor,
        *,
        step: Step | None = None,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: torch.Tensor | None = None,
        greedy: bool = False,
    ) -> None:
        """`out = activation(norm(x) W' + bias) + residual`, on fp32 rows: all of them, or the step's.

        `greedy` says of a bare product that only each row's largest output is wanted. The others may be estimates.
        """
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
        fields = product_fields(weight, norm, activation)
        fields |= {"step": step and step.header, "rows": len(x), "x": x, "out": out, "residual": residual}
        if self._backend(x.device) == "cuda" and len(x) > weight.format.gemv_rows:
            fixed = step is None or len(x) <= GRAPH_ROWS
            submit_python(partial(self._through_cublas, weight, None if fixed else step, fields), capturable=fixed)
        else:
            screened = greedy and weight.format is SPLIT_INT8 and weight.layout.panels and weight.bias is None
            self._launch(
                "screened_linear" if screened else "linear",
                weight.format,
                x.device,
                len(x) * weight.data.numel(),
                **fields,
            )

    def prepare(self, weight: PackedWeight) -> Product:
        """The bare product, for callers that make one at a time with new buffers: the kernel is bound only once."""
        device, where = weight.data.device, self._backend(weight.data.device)

        def general(rows: int, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            with torch.autocast(device.type, enabled=False):
                biased = replace(weight, bias=bias)
                self.forward(x.view(rows, weight.inputs), biased, out.view(rows, weight.outputs))

        if where == "torch":
            return general
        kernels, size = self._target.kernels(device), weight.data.numel()
        most = weight.format.gemv_rows if where == "cuda" else math.inf
        fields = product_fields(weight, None, "none") | dict(step=None, rows=0, x=None, out=None, residual=None)
        call = bind(kernels, f"linear_{weight.format.kernel}", fields)
        launch = call.leaving_open(("rows", "x", "bias", "out"))

        def native(rows: int, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            if rows > most:
                return general(rows, x, bias, out)
            address = None if bias is None else bias.data_ptr()
            kernels.launch(launch, device, rows * size, rows, x.data_ptr(), address, out.data_ptr())

        return native

    def _through_cublas(self, weight: PackedWeight, step: Step | None, fields: dict[str, Any]) -> None:
        """With no `step`, cuBLAS also multiplies rows that are not in use. Rows do not mix, so they do no harm."""
        rows, device = fields["rows"] if step is None else step.count, weight.data.device
        staged = torch.empty(rows, weight.inputs + -weight.inputs % BLOCK, dtype=weight.format.operand, device=device)
        mean_terms = torch.empty(rows, dtype=torch.float32, device=device) if "mean" in weight.parts else None
        fields = fields | {"rows": rows, "mean_terms": mean_terms}
        self._launch("linear_prologue", weight.format, device, **fields, staged=staged)
        self._launch("linear_epilogue", torch.float32, device, **fields, staged=_narrow_product(staged, weight))


def product_fields(weight: PackedWeight, norm: Norm | None, activation: Activation) -> dict[str, Any]:
    """Those of the kernel's params that do not depend on the rows."""
    return dict(
        inputs=weight.inputs,
        outputs=weight.outputs,
        **norm_fields(norm),
        **weight.kernel_fields(),
        bias=weight.bias,
        activation=abi.ACTIVATIONS.index(activation),
        gated=weight.layout.gated,
        exact=weight.format.exact,
    )


def _sums_in_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `torch.mm` takes these operands with an fp32 `out_dtype`."""
    if device.type != "cuda":
        return False
    if dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation


def _narrow_product(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """`x`, in the operand dtype, times the codes. The sums are fp32, and are not rounded."""
    if not _sums_in_fp32(x.dtype, x.device):
        x = x.float()

    def times(matrix: torch.Tensor) -> torch.Tensor:
        matrix = weight.format.widen(matrix, x.shape[1], x.dtype).T
        return x @ matrix if x.dtype == torch.float32 else torch.mm(x, matrix, out_dtype=torch.float32)

    parts = [weight.data] if weight.data.dtype == x.dtype else [weight.data[rows] for rows in weight.chunks()]
    return times(parts[0]) if len(parts) == 1 else torch.cat([times(part) for part in parts], 1)


def reference(x: torch.Tensor, weight: PackedWeight, activation: Activation) -> torch.Tensor:
    result = weight.format.multiply(x, weight.parts, partial(_product, weight=weight))
    if weight.bias is not None:
        result += weight.bias
    return activate(weight.layout.layer_order(result), activation, weight.layout.gated)


def activate(products: torch.Tensor, activation: Activation, gated: bool) -> torch.Tensor:
    if not gated:
        return _ACTIVATIONS[activation](products)
    gate, up = products.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up


def _product(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """fp32 `x` times the codes. Where it pays, `x` is narrowed; else they are widened a chunk at a time."""
    if x.is_cuda:
        return _narrow_product(x.to(weight.format.operand), weight)
    if not weight.layout.panels and weight.format is not INT4:
        matrix = weight.data if weight.data.shape[1] == x.shape[1] else weight.data[:, : x.shape[1]]
        if matrix.dtype == torch.float32:
            return F.linear(x, matrix)
        if x.is_cpu and 0 < x.shape[0] <= _narrow_rows(matrix.dtype):
            if matrix.dtype == torch.int8:
                return torch._weight_int8pack_mm(x.bfloat16(), matrix, _ones(matrix.shape[0])).float()
            result = F.linear(x.to(matrix.dtype), matrix).float()
            if matrix.dtype != torch.float16 or math.isfinite(result.sum()):  # fp16 may have overflowed.
                return result
    return torch.cat([F.linear(x, weight.widened(rows, x.shape[1], torch.float32)) for rows in weight.chunks()], 1)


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
