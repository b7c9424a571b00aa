"""Which GEMM runs between the prologue and the epilogue, and in the fallback, on each kind of GPU."""

from contextlib import contextmanager

import pytest
import torch

from inference.ops.plan import gpu_product, linear, projection
from inference.ops.plan.linear import LinearOp
from inference.ops.plan.projection import Projection
from inference.weights.packed import Packer
from inference.weights.precision import BY_DTYPE

from ..ops import test_linear
from ..ops.steps import error, target

pytestmark = pytest.mark.emulated
on_each_gpu = pytest.mark.parametrize(
    ("dtype", "capability", "fp16_sums", "narrow"),
    [
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
        (torch.int8, (7, 5), False, True),
        (torch.int8, (9, 0), True, False),
        (torch.int8, (12, 0), False, True),
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
        (torch.float32, (9, 0), False, False),
    ],
    ids=str,
)


@contextmanager
def fake_gpu(capability, fp16_sums):
    """Choose the GEMM for CPU tensors as on this GPU. Yield a list that records the `out_dtype` of each `torch.mm`."""
    calls, decide, matmul = [], gpu_product.sums_in_fp32, torch.backends.cuda.matmul
    before, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, fp16_sums
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
            patch.setattr(gpu_product, "sums_in_fp32", lambda dtype, device: decide(dtype, torch.device("cuda")))
            patch.setattr(torch, "mm", lambda a, b, out_dtype: calls.append(out_dtype) or a.float() @ b.float())
            yield calls
    finally:
        matmul.allow_fp16_accumulation = before


@on_each_gpu
def test_operands_are_widened_where_torch_refuses_fp32_sums(emulated, dtype, capability, fp16_sums, narrow):
    with fake_gpu(capability, fp16_sums) as calls:
        test_linear.check(emulated, dtype, 300, 100, 40, norm="rms", extras=True)
    assert calls == [torch.float32] * narrow


class OnGpu(torch.Tensor):
    is_cuda = True


@on_each_gpu
def test_the_fallback_widens_operands_as_the_kernels_do(dtype, capability, fp16_sums, narrow):
    x, matrix = torch.randn(3, 100), torch.randn(40, 100)
    weight = Packer(x.device, panels=False).pack(matrix, BY_DTYPE[dtype])
    with fake_gpu(capability, fp16_sums) as calls:
        result = linear.reference(x.as_subclass(OnGpu), weight, "none")
    assert calls == [torch.float32] * narrow
    assert (result - x @ matrix.T).norm() < test_linear.TOLERANCE[dtype] * (x @ matrix.T).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_the_fallback_scales_rows_into_the_range_of_fp16(dtype):
    x, matrix = torch.randn(4, 100) * torch.tensor([1e-12, 1, 1e12, 0])[:, None], torch.randn(40, 100)
    weight = Packer(x.device, panels=False).pack(matrix, BY_DTYPE[dtype])
    result = linear.reference(x.as_subclass(OnGpu), weight, "none")
    assert max(map(error, result, x.double() @ matrix.double().T)) < test_linear.TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_many_logits_pass_through_cublas_in_parts(emulated, dtype, monkeypatch):
    monkeypatch.setattr(projection, "_SMALL_OUTPUT", 0)
    monkeypatch.setattr(projection, "_MAX_CHUNK_ELEMENTS", 320 * 50)
    rows, product = [], gpu_product.narrow_product
    monkeypatch.setattr(gpu_product, "narrow_product", lambda x, *rest: rows.append(len(x)) or product(x, *rest))
    x, matrix = torch.randn(950, 64), torch.randn(50, 64)
    head = Projection(test_linear.packed(matrix, None, dtype, emulated), LinearOp(target(emulated)))
    assert (
        error(head(x, torch.float32, packed_bias=True), x.double() @ matrix.double().T) < test_linear.TOLERANCE[dtype]
    )
    assert rows == [320, 320, 310]
