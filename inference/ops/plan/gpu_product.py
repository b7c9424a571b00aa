"""Chooses the GPU matmul method for a number of rows, and implements the methods that run through torch.

`scripts/gpu_speed.py thresholds` times each choice on both sides of its threshold.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ...runtime.plan import GRAPH_ROWS, scratch
from ...weights.formats import BLOCK, WeightFormat
from ...weights.packed import PackedWeight

Method = Literal["gemv", "mma", "cublas"]

MAX_GEMV_ROWS = 1
"""Maximum rows for the GEMV kernel, which does everything in fp32. Tensor cores need a second kernel to round `x`."""
MAX_FP32_GEMV_ROWS = 8
MAX_MMA_ROWS = 64
MAX_QUANTIZED_MMA_ROWS = 256
"""Higher than `MAX_MMA_ROWS`, since cuBLAS needs the codes widened in memory, which moves 5x the bytes or more."""
MAX_EXPERT_MMA_ROWS = 128
"""Maximum average rows per expert for the MMA kernel. With more, it pays to wait for the counts that cuBLAS needs."""


def method(format: WeightFormat, rows: int) -> Method:
    if rows <= (MAX_FP32_GEMV_ROWS if format.exact else MAX_GEMV_ROWS):
        return "gemv"
    if format.exact or rows > (MAX_QUANTIZED_MMA_ROWS if format.quantized else MAX_MMA_ROWS):
        return "cublas"
    return "mma"


def experts_method(format: WeightFormat, tokens: int, rows_per_expert: float) -> Method:
    if tokens > GRAPH_ROWS and (format.exact or rows_per_expert > MAX_EXPERT_MMA_ROWS):
        return "cublas"
    return "gemv" if format.exact or tokens <= MAX_GEMV_ROWS else "mma"


NO_EXPERTS = {"experts": 0, "stride": 0, "offsets": None, "sources": None}


def padded_inputs(weight: PackedWeight) -> int:
    return weight.inputs + -weight.inputs % BLOCK


def staging_fields(weight: PackedWeight, rows: int) -> dict[str, Any]:
    """Return the kernel fields for the scratch buffers that hold the prologue's results (cuda/staging.cuh)."""
    staged = scratch(rows * padded_inputs(weight), weight.format.operand, weight.data.device)
    return {"x_rows": rows, "staged": staged, "terms": scratch(2 * rows, torch.float32, weight.data.device)}


def sums_in_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether `torch.mm` accepts operands of `dtype` with an fp32 `out_dtype`."""
    if device.type != "cuda":
        return False
    if dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation


def narrow_product(x: Tensor, weight: PackedWeight, widen: Callable[[Tensor], Tensor]) -> Tensor:
    """Multiply `x`, in the operand dtype, by the weight's codes, accumulating in fp32. `widen` converts the codes."""
    mixed_precision = sums_in_fp32(x.dtype, x.device)
    x = x if mixed_precision else x.float()

    def multiply(codes: Tensor) -> Tensor:
        matrix = widen(codes).T
        return torch.mm(x, matrix, out_dtype=torch.float32) if mixed_precision else x @ matrix.float()

    chunks = [slice(None)] if weight.data.dtype == x.dtype else weight.chunks()
    if len(chunks) == 1:
        return multiply(weight.data)
    result = x.new_empty(len(x), len(weight.data), dtype=torch.float32)
    for rows in chunks:
        result[:, rows] = multiply(weight.data[rows])
    return result


def reference_product(x: Tensor, weight: PackedWeight) -> Tensor:
    """Multiply fp32 `x` by the codes on the torch path. Like the kernels, scale each row into fp16's range."""
    format = weight.format

    def widen(codes: Tensor) -> Tensor:
        return format.widen(codes, x.shape[1], format.operand)

    if format.operand != torch.float16:
        return narrow_product(x.to(format.operand), weight, widen)
    scales = (x.abs().amax(1, keepdim=True).log2().ceil() - 14).clamp(-126, 114).exp2()
    return narrow_product((x / scales).half(), weight, widen).mul_(scales)
