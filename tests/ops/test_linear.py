import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.ops.plan.linear import LinearOp
from inference.ops.plan.norm import Norm
from inference.weights.packed import Packer
from inference.weights.precision import BY_DTYPE
from inference.weights.quantized import INT4, SPLIT_INT8

from .exact import threads
from .steps import FORMATS, error, step_with, target

ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
}
# Matrix units round the activations and the result to the weight's format; int8 rounds both factors to 8 bits.
TOLERANCE = {torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.int8: 2.5e-2}
TOLERANCE[torch.int4] = TOLERANCE[torch.int8]  # Against the dequantized weights.


def packed(matrix, bias, dtype, device, split=False, **options):
    weight = Packer.for_target(target(device)).pack(matrix, SPLIT_INT8 if split else BY_DTYPE[dtype], **options)
    return weight.with_bias(None if bias is None else bias.to(device))


def held(matrix, weight):
    """Return the matrix to compare with: for int4 the dequantized one, as quantization error would hide a kernel's.

    tests/weights checks the dequantized values against the format's definition.
    """
    return weight.unpack(torch.float32).cpu() if weight.format is INT4 else matrix


def check(device, dtype, rows, inputs, outputs, norm=None, activation="none", gated=False, extras=False, **options):
    x = torch.randn(rows, inputs) + (3 if norm else 0)
    matrix = torch.randn(outputs * (1 + gated), inputs) / math.sqrt(inputs)
    matrix = matrix.to(dtype).float() if dtype.is_floating_point else matrix
    bias, residual = (torch.randn(len(matrix)), torch.randn(rows, outputs)) if extras else (None, None)
    gain, shift = torch.randn(inputs), torch.randn(inputs)

    weight = packed(matrix, bias, dtype, device, gated=gated, **options)

    y = x.double()
    if norm:
        y = y - y.mean(1, keepdim=True) if norm == "layer" else y
        y = y / (y.square().mean(1, keepdim=True) + 1e-5).sqrt() * gain + shift
    y = y @ held(matrix, weight).double().T + (bias if extras else 0)
    expected = ACTIVATIONS[activation](y[:, :outputs]) * (y[:, outputs:] if gated else 1) + (residual if extras else 0)

    out = residual.to(device) if extras else torch.full((rows, outputs), torch.nan, device=device)
    LinearOp(target(device))(
        x.to(device),
        weight,
        out,
        norm=norm and Norm(f"{norm}_norm", gain.to(device), shift.to(device), 1e-5),
        activation=activation,
        residual=out if extras else None,
    )
    # A handful of outputs may all be small by chance, so the error is taken against at least unit size.
    assert (out.cpu() - expected).norm() <= TOLERANCE[dtype] * max(expected.norm(), math.sqrt(out.numel() + 8))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_tile_height_matches_float64(dtype, device):
    for rows in (0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 25):
        check(device, dtype, rows, 100, 40, extras=True)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_plain_and_gated_activations_match_float64(activation, dtype, device):
    check(device, dtype, 3, 64, 37, norm="layer", activation=activation, extras=True)
    check(device, dtype, 2, 72, 37, norm="rms", activation=activation, gated=True, extras=True)


@pytest.mark.large
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 5000, 300), (14, 4200, 300), (26, 5000, 40), (301, 1100, 290), (409, 4160, 33)], ids=str
)
def test_several_cache_blocks_match_float64(shape, dtype, device):
    with threads(3):
        check(device, dtype, *shape, norm="rms", extras=True)


@given(
    st.sampled_from(FORMATS),
    st.tuples(st.integers(1, 30), st.integers(8, 200), st.integers(1, 100)),
    st.sampled_from([None, "layer", "rms"]),
    st.booleans(),
    st.integers(1, 3),
)
def test_any_shape_matches_float64(device, dtype, shape, norm, extras, count):
    with threads(count):
        check(device, dtype, *shape, norm=norm, extras=extras)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_accurate_over_its_whole_range(activation, device):
    x = torch.cat([torch.linspace(-12, 12, 60), torch.tensor([-1e4, -100, 100, 1e4])])[None]
    out = torch.empty_like(x, device=device)
    LinearOp(target(device))(
        x.to(device), packed(torch.eye(64), None, torch.float32, device), out, activation=activation
    )
    torch.testing.assert_close(out.cpu().double(), ACTIVATIONS[activation](x.double()), rtol=1e-6, atol=1e-6)


def test_only_the_steps_rows_are_written(device):
    out = torch.full((4, 8), 7.0, device=device)
    weight = packed(torch.ones(8, 16), None, torch.float32, device)
    LinearOp(target(device))(torch.ones(4, 16, device=device), weight, out, step=step_with(3, device, capacity=4))
    assert out[:, 0].tolist() == [16, 16, 16, 7]


def test_activations_past_the_range_of_fp16_do_not_overflow(device):
    weight, large = packed(torch.ones(8, 16), None, torch.float16, device), 3 * 2**15  # Tensor cores keep 11 bits.
    for rows in 1, 2, 70:
        out = torch.empty(rows, 8, device=device)
        LinearOp(target(device))(torch.full((rows, 16), float(large), device=device), weight, out)
        assert (out == 16 * large).all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4], ids=str)
def test_integers_do_not_saturate(dtype, device):
    # A single channel rotates to a constant block, so every byte of both factors is at its largest.
    x, matrix = torch.zeros(5, 128), torch.zeros(32, 128)
    x[:, 0], matrix[:, 0] = 1, 1
    out = torch.empty(5, 32, device=device)
    LinearOp(target(device))(x.to(device), packed(matrix, None, dtype, device), out)
    assert (out - 1).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4], ids=str)
def test_balanced_matrices_match_float64(dtype, device):
    for rows, inputs in (1, 576), (7, 100), (30, 1):
        sizes = torch.rand(inputs) + 0.5
        check(device, dtype, rows, inputs, 40, gated=rows == 7, extras=True, input_sizes=sizes)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4], ids=str)
def test_balancing_protects_large_inputs_and_spares_those_never_seen(dtype, device):
    matrix, sizes = torch.randn(200, 128), torch.ones(128)
    sizes[::64], sizes[5] = 30, 0

    def error_on(x, input_sizes):
        out = torch.empty(16, 200, device=device)
        LinearOp(target(device))(x.to(device), packed(matrix, None, dtype, device, input_sizes=input_sizes), out)
        return error(out, x.double() @ matrix.double().T)

    x, other = torch.randn(16, 128) * sizes, torch.randn(16, 128)
    assert error_on(x, sizes) < 0.6 * error_on(x, None)
    assert error_on(other, sizes) < 2 * error_on(other, None)


def test_a_split_int8_head_matches_float64(device):
    for rows in 1, 2, 5, 30:
        check(device, torch.int8, rows, 150, 70, split=True, mean_centered=True)


@pytest.mark.large
def test_a_split_int8_head_of_several_cache_blocks_matches_float64(device):
    check(device, torch.int8, 30, 4200, 70, split=True, mean_centered=True)


@given(st.integers(1, 3), st.integers(1, 200), st.integers(1, 900), st.sampled_from([1, 1e-3]), st.integers(1, 3))
def test_a_greedy_step_finds_the_largest_logit_to_the_bit(device, rows, inputs, outputs, spread, count):
    """With a small `spread` the rows are all but equal, and the high nibbles cannot tell which is best."""
    matrix, x = torch.randn(inputs) + spread * torch.randn(outputs, inputs), torch.randn(rows, inputs, device=device)
    weight = packed(matrix, None, torch.int8, device, split=True, mean_centered=spread == 1)
    full, screened = torch.empty(2, rows, outputs, device=device)
    with threads(count):
        LinearOp(target(device))(x, weight, full)
        LinearOp(target(device))(x, weight, screened, greedy=True)
    assert all(map(torch.equal, screened.max(1), full.max(1)))


def test_a_greedy_step_multiplies_few_panels_in_full(device):
    weight, x = packed(torch.randn(3200, 128), None, torch.int8, device, split=True), torch.randn(1, 128)
    if not weight.layout.panels:
        pytest.skip("only the CPU's kernels screen")
    full, screened = torch.empty(2, 1, 3200)
    LinearOp(target(device))(x, weight, full)
    LinearOp(target(device))(x, weight, screened, greedy=True)
    assert (screened == full).float().mean() < 0.3 and error(screened, full.double()) < 0.15


def test_a_mean_centered_head_keeps_the_differences_between_logits(device):
    matrix = (torch.randn(200, 64) + 30 * torch.randn(64)) * torch.logspace(-2, 1, 64)
    x = torch.randn(4, 64) / torch.logspace(-2, 1, 64)
    out = torch.empty(4, 200, device=device)
    LinearOp(target(device))(x.to(device), packed(matrix, None, torch.int8, device, mean_centered=True), out)
    expected = x.double() @ matrix.double().T
    assert (out.cpu() - expected).norm() < 0.02 * (expected - expected.mean(1, keepdim=True)).norm()


def test_a_mean_centered_head_is_balanced_against_its_inputs(device):
    matrix, sizes = torch.randn(200, 128), torch.ones(128)
    sizes[::64] = 30
    x, errors = torch.randn(16, 128) * sizes, []
    for input_sizes in None, sizes.to(device):
        out = torch.empty(16, 200, device=device)
        LinearOp(target(device))(
            x.to(device), packed(matrix, None, torch.int8, device, mean_centered=True, input_sizes=input_sizes), out
        )
        errors.append(error(out, x.double() @ matrix.double().T))
    assert errors[1] < 0.6 * errors[0]


def test_a_mean_centered_head_takes_zero_columns_and_zero_gains(device):
    x, out = torch.randn(3, 70), torch.empty(3, 9, device=device)
    for matrix in torch.zeros(9, 70), torch.randn(9, 70) * (torch.arange(70) < 5):
        for sizes in None, torch.zeros(70, device=device):
            weight = packed(matrix, None, torch.int8, device, mean_centered=True, input_sizes=sizes)
            LinearOp(target(device))(x.to(device), weight, out)
            expected = x.double() @ matrix.double().T
            assert (out.cpu() - expected).norm() <= TOLERANCE[torch.int8] * expected.norm()


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_nan_reaches_its_own_row_only(dtype, device):
    x = torch.randn(3, 70)
    x[1, 5] = torch.nan
    out = torch.empty(3, 9, device=device)
    LinearOp(target(device))(x.to(device), packed(torch.randn(9, 70), None, dtype, device), out)
    assert out.isnan().sum(1).tolist() == [0, 9, 0]


def test_fp32_weights_that_are_bf16_values_lose_nothing(device):
    matrix, x = torch.randn(40, 96).bfloat16().float(), torch.randn(9, 96)
    weight, out = packed(matrix, None, torch.float32, device), torch.empty(9, 40, device=device)
    LinearOp(target(device))(x.to(device), weight, out)
    assert weight.data.dtype == (torch.bfloat16 if weight.layout.panels else torch.float32)
    assert error(out, x.double() @ matrix.double().T) < 1e-6


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("panels", [False, True], ids=["rows", "panels"])
def test_unpacking_gives_the_matrix_back(panels, dtype, gated):
    matrix = torch.randn(70, 74).T
    weight = Packer(matrix.device, panels).pack(
        matrix, BY_DTYPE[dtype], gated, mean_centered=not gated and dtype != torch.int4
    )
    if dtype.is_floating_point:
        assert torch.equal(weight.unpack(dtype), matrix.to(dtype))
    else:
        assert weight.data.itemsize == 1
        assert error(weight.unpack(torch.float32), matrix.double()) < (0.01 if dtype == torch.int8 else 0.1)


def test_a_mismatched_buffer_is_refused_by_name(device):
    weight = packed(torch.ones(8, 16), None, torch.float32, device)
    with pytest.raises(ValueError, match=r"out must be contiguous float32 \[2, 8\]"):
        LinearOp(target(device))(torch.ones(2, 16, device=device), weight, torch.ones(2, 9, device=device))
