"""The groupwise formats on both sides of the CUDA kernels' thresholds. tests/ops/test_groupwise.py runs on them too."""

import pytest
import torch
import torch.nn.functional as F

from inference.ops.plan import gpu_product
from inference.ops.plan.linear import LinearOp
from inference.ops.plan.norm import Norm
from inference.weights.precision import FORMATS

from ..ops.steps import error, target
from ..ops.test_groupwise import every_variant, packed, product
from . import emulator
from .conftest import once

# One row is multiplied in fp32, where the nibbles' excess of 136 costs about 5 bits. More rows are rounded to fp16.
GEMV_TOLERANCE, FP16_TOLERANCE = 2e-5, 1e-3
CUBLAS_ROWS = gpu_product.MAX_QUANTIZED_MMA_ROWS + 1
every_tag_type = pytest.mark.parametrize(
    "format", [FORMATS[name] for name in ("q4_g64_offset", "iq4_g32", "q5_g32_offset")], ids=lambda format: format.name
)


def check(device, format, rows, inputs, outputs, gated=False, reordered=False):
    """Compare a product that has a layer norm, a bias and a residual with float64."""
    order = torch.randperm(inputs) if reordered else None
    weight, matrix = packed(format, outputs * (1 + gated), inputs, device, gated, order)
    x, (gain, shift) = torch.randn(rows, inputs) + 3, torch.randn(2, inputs)
    bias, residual = torch.randn(len(matrix)), torch.randn(rows, outputs)
    y = F.layer_norm(x.double(), [inputs], gain.double(), shift.double(), 1e-5) @ matrix.T + bias
    expected = y[:, :outputs] * (y[:, outputs:] if gated else 1) + residual
    norm = Norm("layer_norm", gain.to(device), shift.to(device), 1e-5)
    out = product(x, weight.with_bias(bias.to(device)), device, norm=norm, residual=residual.to(device))
    assert error(out, expected) < (GEMV_TOLERANCE if rows == 1 else FP16_TOLERANCE)


@once
@every_variant
def test_every_method_rounds_no_more_than_its_arithmetic_must(cuda, format):
    for rows in 1, 2, CUBLAS_ROWS:
        check(cuda, format, rows, 130, 37, gated=True, reordered=format.variant % 2 == 0)


@once
@every_tag_type
def test_gemv_takes_several_stretches_pairs_and_slices(cuda, format):
    check(cuda, format, 1, 4200, 139)
    # The emulator's shared memory holds 16,128 inputs, and an H100's 57,856.
    check(cuda, format, 1, 16200, 139, reordered=True)
    check(cuda, format, 1, 60000, 9, gated=True)


@once
@every_tag_type
def test_tensor_cores_in_every_height_of_tile_and_split_of_the_inputs(cuda, format, monkeypatch):
    monkeypatch.delattr(LinearOp, "_through_cublas")
    for rows, inputs, outputs in (2, 4200, 9), (8, 64, 131), (9, 2100, 70), (17, 700, 139), (33, 1100, 5), (65, 300, 9):
        check(cuda, format, rows, inputs, outputs, gated=rows % 2 == 0, reordered=rows < 10)


@once
def test_cublas_gets_the_matrix_in_chunks(cuda):
    check(cuda, FORMATS["q6_g16"], CUBLAS_ROWS, 2100, 130)  # On the CPU, in two chunks.


@once
@pytest.mark.parametrize("rows", [1, 3, CUBLAS_ROWS])
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_inputs_of_any_size_keep_their_precision(cuda, rows, size):
    (weight, matrix), x = packed(FORMATS["q4_g32"], 20, 128, cuda), torch.randn(rows, 128)
    assert error(product(x * size, weight, cuda) / size, x.double() @ matrix.T) < FP16_TOLERANCE


@once
def test_a_prepared_product_takes_every_method(cuda):
    weight, matrix = packed(FORMATS["q8_g32"], 20, 100, cuda, order=torch.randperm(100))
    multiply = LinearOp(target(cuda)).prepare(weight)
    for rows in 1, 3, CUBLAS_ROWS:
        x, out = torch.randn(rows, 100), torch.empty(rows, 20, device=cuda)
        multiply(rows, x.to(cuda), None, out)
        assert error(out, x.double() @ matrix.T) < FP16_TOLERANCE


@pytest.mark.emulated
@pytest.mark.parametrize("architecture", [70, 75])
def test_a_gpu_without_tensor_cores_takes_a_tile_for_each_row(emulated, architecture):
    with emulator.schedule(architecture=architecture):
        check(emulated, FORMATS["q4_g16_offset"], 6, 300, 40, gated=True)
        ran = " ".join(name for name, launched in emulator.kernels().items() if launched)
    assert ("gemv_kernel" in ran, "mma_kernel" in ran) == (architecture == 70, architecture == 75)
