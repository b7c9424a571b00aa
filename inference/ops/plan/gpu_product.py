"""Which product a GPU runs for so many rows, and the ones that torch forms there.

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

GEMV_ROWS = 1
"""Up to so many, one kernel does everything in fp32. The tensor cores need a second, to round the rows."""
FP32_GEMV_ROWS = 8
MMA_ROWS = 64
QUANTIZED_MMA_ROWS = 256
"""cuBLAS needs the codes widened in memory first, which moves five times their bytes or more."""
EXPERT_MMA_ROWS = 128
"""For each expert, on average. More are worth the wait for their counts, which cuBLAS needs."""


def method(format: WeightFormat, rows: int) -> Method:
    if rows <= (FP32_GEMV_ROWS if format.exact else GEMV_ROWS):
        return "gemv"
    if format.exact or rows > (QUANTIZED_MMA_ROWS if format.quantized else MMA_ROWS):
        return "cublas"
    return "mma"


def experts_method(format: WeightFormat, tokens: int, rows_each: float) -> Method:
    if tokens > GRAPH_ROWS and (format.exact or rows_each > EXPERT_MMA_ROWS):
        return "cublas"
    return "gemv" if format.exact or tokens <= GEMV_ROWS else "mma"


NO_EXPERTS = {"experts": 0, "stride": 0, "offsets": None, "sources": None}


def padded_inputs(weight: PackedWeight) -> int:
    return weight.inputs + -weight.inputs % BLOCK


def staging_fields(weight: PackedWeight, rows: int) -> dict[str, Any]:
    """Room for the prologue's results (cuda/staging.cuh)."""
    staged = scratch(rows * padded_inputs(weight), weight.format.operand, weight.data.device)
    return {"x_rows": rows, "staged": staged, "terms": scratch(2 * rows, torch.float32, weight.data.device)}


def sums_in_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `torch.mm` takes these operands with an fp32 `out_dtype`."""
    if device.type != "cuda":
        return False
    if dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation


def narrow_product(x: Tensor, weight: PackedWeight, widen: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, in the operand dtype, times the codes, of which `widen` makes operands. The sums are fp32."""
    narrow = sums_in_fp32(x.dtype, x.device)
    x = x if narrow else x.float()

    def times(codes: Tensor) -> Tensor:
        matrix = widen(codes).T
        return torch.mm(x, matrix, out_dtype=torch.float32) if narrow else x @ matrix.float()

    chunks = [slice(None)] if weight.data.dtype == x.dtype else weight.chunks()
    if len(chunks) == 1:
        return times(weight.data)
    result = x.new_empty(len(x), len(weight.data), dtype=torch.float32)
    for rows in chunks:
        result[:, rows] = times(weight.data[rows])
    return result


def reference_product(x: Tensor, weight: PackedWeight) -> Tensor:
    """fp32 `x` times the codes, on the torch path. Like the kernels, it scales each row into fp16's range."""
    format = weight.format

    def widen(codes: Tensor) -> Tensor:
        return format.widen(codes, x.shape[1], format.operand)

    if format.operand != torch.float16:
        return narrow_product(x.to(format.operand), weight, widen)
    scales = (x.abs().amax(1, keepdim=True).log2().ceil() - 14).clamp(-126, 114).exp2()
    return narrow_product((x / scales).half(), weight, widen).mul_(scales)
