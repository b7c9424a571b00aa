"""A matrix product, fused with the norm before it and the bias, activation, gate and residual after it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ...batching.step import Step
from ...build import cpu_recipe
from ...config import Activation
from ...runtime import abi
from ...runtime.backend import Backend
from ...runtime.plan import bind, scratch, submit_python
from ...spec.mlp import ClampedSwiglu
from ...weights.adapter import matrix_key
from ...weights.packed import MixedWeight, PackedWeight
from ...weights.quantized import SPLIT_INT8
from . import gpu_product
from .activations import activate
from .base import PlanOp, check_rows
from .gpu_product import NO_EXPERTS, Method, staging_fields
from .lora import LoraOp
from .norm import Norm, norm_fields

torch_linear = torch._C._nn.linear
"""`F.linear` as torch defines it. A user's wrapper around that name has already run when a product arrives here."""
Gemm = Callable[[int, torch.Tensor, torch.Tensor | None, torch.Tensor], None]
"""A bound matmul, called as `(rows, x, bias, out)`. The tensors must be contiguous fp32, and are not checked. The bias
is in the order of the stored rows."""

_PER_CALL_FIELDS = "rows", "x", "bias", "out"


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
        """Compute `out = activation(norm(x) W' + bias) + residual` on fp32 rows: the step's, or all if there is none.

        A token that has a LoRA adapter in the step gets that adapter's update of `weight` too, before the activation.
        `greedy`, for a plain product, says that only each row's largest output is needed. The others may be estimates.
        """
        check_rows(weight.data.device, len(x), x=(x, weight.inputs), out=(out, weight.outputs))
        check_rows(x.device, len(x), residual=(residual, weight.outputs))
        if step is not None and step.adapters.find(matrix_key(weight)) is not None:
            return self._with_adapters(x, weight, out, step, norm, activation, residual)
        self._multiply_pieces(x, weight, out, step, norm, activation, residual, greedy)

    def _with_adapters(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        out: torch.Tensor,
        step: Step,
        norm: Norm | None,
        activation: Activation,
        residual: torch.Tensor | None,
    ) -> None:
        """Run the product without its activation, which `LoraOp` applies. So the weight's format does not matter."""
        layout, plain, sums, early_residual = weight.layout, weight, out, None
        if layout.gated:
            plain = weight.ungated()
        if not layout.gated and activation == "none":
            early_residual, residual = residual, None
        elif layout.gated or residual is not None:
            sums = scratch(len(x) * plain.outputs, torch.float32, x.device).view(len(x), plain.outputs)
        self._multiply_pieces(x, plain, sums, step, norm, "none", early_residual, False)
        LoraOp(self._target)(step, x, weight, sums, out, norm, activation, residual)

    def _multiply_pieces(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        out: torch.Tensor,
        step: Step | None,
        norm: Norm | None,
        activation: Activation,
        residual: torch.Tensor | None,
        greedy: bool,
    ) -> None:
        pieces = weight.with_rows() if isinstance(weight, MixedWeight) else [(weight, slice(None))]
        for piece, outputs in pieces:
            piece_residual = None if residual is None else residual[:, outputs]
            self._multiply(x, piece, out[:, outputs], step, norm, activation, piece_residual, greedy)

    def _multiply(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        out: torch.Tensor,
        step: Step | None,
        norm: Norm | None,
        activation: Activation,
        residual: torch.Tensor | None,
        greedy: bool,
    ) -> None:
        if self._backend(x.device) == "torch":

            def run() -> None:
                x_rows, residual_rows, out_rows = x, residual, out
                # Even slicing takes a noticeable part of a decode step.
                if step is not None and step.count < x.shape[0]:
                    x_rows, out_rows = x[: step.count], out[: step.count]
                    residual_rows = None if residual is None else residual[: step.count]
                result = reference(x_rows if norm is None else norm(x_rows), weight, activation)
                if residual_rows is None:
                    out_rows.copy_(result)
                else:
                    torch.add(result, residual_rows, out=out_rows)

            submit_python(run)
            return
        fields = product_fields(weight, norm, activation)
        fields |= {"step": step and step.header, "rows": len(x), "x": x, "out": out, "residual": residual}
        fields["out_stride"] = out.stride(0)
        method = gpu_product.method(weight.format, len(x)) if self._backend(x.device) == "cuda" else None
        if method == "cublas":
            submit_python(partial(self._through_cublas, weight, step, fields), capturable=True)
        elif method == "mma":
            self._launch(
                "mma_linear", weight.format, x.device, **fields, **NO_EXPERTS, **staging_fields(weight, len(x))
            )
        else:
            screened = greedy and weight.format is SPLIT_INT8 and weight.layout.panels and weight.bias is None
            self._launch(
                "screened_linear" if screened else "linear",
                weight.format,
                x.device,
                len(x) * weight.data.numel(),
                **fields,
            )

    def prepare(self, weight: PackedWeight) -> Gemm:
        """Bind the kernel once and return the plain product, for callers that pass new buffers on every call."""
        device, backend_name = weight.data.device, self._backend(weight.data.device)

        def general(rows: int, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            with torch.autocast(device.type, enabled=False):
                biased = replace(weight, bias=bias)
                self.forward(x.view(rows, weight.inputs), biased, out.view(rows, weight.outputs))

        if backend_name == "torch":
            return general
        kernels, size = self._target.kernels(device), weight.data.numel()
        fields = product_fields(weight, None, "none") | dict(step=None, rows=0, x=None, out=None, residual=None)
        launch = bind(kernels, f"linear_{weight.format.kernel}", fields).leaving_open(_PER_CALL_FIELDS)

        def native(rows: int, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            address = None if bias is None else bias.data_ptr()
            kernels.launch(launch, device, rows * size, rows, x.data_ptr(), address, out.data_ptr())

        if backend_name == "cpu":
            return native
        products: dict[Method, Gemm] = {"gemv": native, "cublas": general}
        if not weight.format.exact:
            products["mma"] = _prepare_mma(kernels, weight, fields)
        return lambda rows, *tensors: products[gpu_product.method(weight.format, rows)](rows, *tensors)

    def uses_cublas(self, weight: PackedWeight, rows: int) -> bool:
        """Return whether the product runs on cuBLAS, in which case it needs a second buffer of the output's size."""
        return self._backend(weight.data.device) == "cuda" and gpu_product.method(weight.format, rows) == "cublas"

    def _through_cublas(self, weight: PackedWeight, step: Step | None, fields: dict[str, Any]) -> None:
        """Run the product on cuBLAS. It also multiplies some unused rows, which is harmless: rows are independent."""
        format, device, width = weight.format, weight.data.device, gpu_product.padded_inputs(weight)
        rows = fields["rows"] if step is None else min(step.rounded_count, fields["rows"])

        def widen(codes: torch.Tensor) -> torch.Tensor:
            if not format.quantized:
                return codes
            wide = codes.new_empty(len(codes), width, dtype=format.operand)
            self._launch(
                "widen", format, device, rows=len(codes), width=width, weight=codes, variant=format.variant, out=wide
            )
            return wide

        staged = torch.empty(rows, width, dtype=format.operand, device=device)
        terms = torch.empty(rows, 2, dtype=torch.float32, device=device)
        fields = fields | NO_EXPERTS | {"rows": rows, "x_rows": rows, "terms": terms}
        self._launch("linear_prologue", format, device, **fields, staged=staged)
        sums = gpu_product.narrow_product(staged, weight, widen)
        self._launch("linear_epilogue", torch.float32, device, **fields, staged=sums)


def _prepare_mma(kernels: Backend, weight: PackedWeight, fields: dict[str, Any]) -> Gemm:
    device, row_bytes = weight.data.device, 2 * gpu_product.padded_inputs(weight)
    staging = dict(x_rows=0, staged=None, terms=None)
    call = bind(kernels, f"mma_linear_{weight.format.kernel}", fields | NO_EXPERTS | staging)
    launch = call.leaving_open((*_PER_CALL_FIELDS, *staging))

    def product(rows: int, x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        workspace = x.new_empty(rows * (row_bytes + 8), dtype=torch.uint8)
        operands = x.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
        kernels.launch(
            launch, device, None, rows, *operands, rows, workspace.data_ptr(), workspace.data_ptr() + rows * row_bytes
        )

    return product


def product_fields(weight: PackedWeight, norm: Norm | None, activation: Activation | ClampedSwiglu) -> dict[str, Any]:
    """Return the fields of the kernel's params that do not depend on the input rows."""
    swiglu = activation if isinstance(activation, ClampedSwiglu) else None
    return dict(
        inputs=weight.inputs,
        outputs=weight.outputs,
        out_stride=weight.outputs,
        **norm_fields(norm),
        **weight.kernel_fields(),
        order=weight.parts.get("order"),
        bias=weight.bias,
        activation=abi.ACTIVATIONS.index("none" if swiglu else activation),
        gated=weight.layout.gated,
        swiglu_alpha=swiglu.alpha if swiglu else 0.0,
        swiglu_limit=swiglu.limit if swiglu else 0.0,
        exact=weight.format.exact,
    )


def reference(x: torch.Tensor, weight: PackedWeight, activation: Activation) -> torch.Tensor:
    result = weight.format.multiply(x, weight.parts, partial(_product, weight=weight))
    if weight.bias is not None:
        result += weight.bias
    return activate(weight.layout.layer_order(result), activation, weight.layout.gated)


def _product(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """Multiply fp32 `x` by the codes. Cast `x` down where that is faster; otherwise widen the codes chunk by chunk."""
    if x.is_cuda:
        return gpu_product.reference_product(x, weight)
    if not weight.layout.panels and weight.data.dtype != torch.uint8:  # Those codes must be decoded first.
        matrix = weight.data if weight.data.shape[1] == x.shape[1] else weight.data[:, : x.shape[1]]
        if matrix.dtype == torch.float32:
            return torch_linear(x, matrix)
        if x.is_cpu and 0 < x.shape[0] <= _max_low_precision_rows(matrix.dtype):
            if matrix.dtype == torch.int8:
                return torch._weight_int8pack_mm(x.bfloat16(), matrix, _ones(matrix.shape[0])).float()
            result = torch_linear(x.to(matrix.dtype), matrix).float()
            if matrix.dtype != torch.float16 or math.isfinite(result.sum()):  # fp16 may have overflowed.
                return result
        # bf16 holds int8 codes exactly, and its product is several times faster where the processor has one.
        if matrix.dtype == torch.int8 and x.is_cpu and len(x) <= _max_low_precision_rows(torch.bfloat16):
            x = x.bfloat16()
    products = [torch_linear(x, weight.widened(rows, x.shape[1], x.dtype)) for rows in weight.chunks()]
    return torch.cat(products, 1).float()


@cache
def _max_low_precision_rows(dtype: torch.dtype) -> float:
    """Return the most rows for which torch's CPU matmul in the stored dtype is faster than widening the matrix."""
    if dtype == torch.int8:
        return 64
    return math.inf if ("avx512_bf16" if dtype == torch.bfloat16 else "avx512_fp16") in cpu_recipe.features() else 8


@cache
def _ones(count: int) -> torch.Tensor:
    """Return unit scales for torch's int8 matmul. It takes its scales in bf16, which would round the real ones."""
    return torch.ones(count, dtype=torch.bfloat16, device="cpu")
