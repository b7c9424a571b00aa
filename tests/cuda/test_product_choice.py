"""Which product stands between the prologue and the epilogue, and in the fallback, on GPUs of each kind."""

from contextlib import contextmanager

import pytest
import torch

from inference.ops.plan import linear
from inference.weights.packed import Packer
from inference.weights.precision import BY_DTYPE

from ..ops import test_linear

pytestmark = pytest.mark.emulated
on_each_gpu = pytest.mark.parametrize(
    ("dtype", "capability", "fp16_sums", "narrow"),
    [
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
        (torch.int8, (7, 5), False, False),
        (torch.int8, (12, 0), False, True),
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
        (torch.float32, (9, 0), False, False),
    ],
    ids=str,
)


@contextmanager
def gpu(capability, fp16_sums):
    """Decides for CPU tensors as for this GPU's. The value lists the `out_dtype` of each `torch.mm`."""
    calls, decide, matmul = [], linear._sums_in_fp32, torch.backends.cuda.matmul
    before, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, fp16_sums
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
            patch.setattr(linear, "_sums_in_fp32", lambda dtype, device: decide(dtype, torch.device("cuda")))
            patch.setattr(torch, "mm", lambda a, b, out_dtype: calls.append(out_dtype) or a.float() @ b.float())
            yield calls
    finally:
        matmul.allow_fp16_accumulation = before


@on_each_gpu
def test_operands_are_widened_where_torch_refuses_fp32_sums(emulated, dtype, capability, fp16_sums, narrow):
    with gpu(capability, fp16_sums) as calls:
        test_linear.check(emulated, dtype, 17, 100, 40, norm="rms", extras=True)
    assert calls == [torch.float32] * narrow


class OnGpu(torch.Tensor):
    is_cuda = True


@on_each_gpu
def test_the_fallback_chooses_alike(dtype, capability, fp16_sums, narrow):
    x, matrix = torch.randn(3, 100), torch.randn(40, 100)
    weight = Packer(x.device, panels=False).pack(matrix, BY_DTYPE[dtype])
    with gpu(capability, fp16_sums) as calls:
        result = linear.reference(x.as_subclass(OnGpu), weight, "none")
    assert calls == [torch.float32] * narrow
    assert (result - x @ matrix.T).norm() < test_linear.TOLERANCE[dtype] * (x @ matrix.T).norm()
