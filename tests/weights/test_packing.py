import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.weights import layout
from inference.weights.packed import Packer
from inference.weights.precision import BY_DTYPE
from inference.weights.quantized import INT4, INT8, SPLIT_INT8
from inference.weights.source import Stacked

from ..ops.exact import FLOATS, threads
from ..ops.steps import error, target

CPU = torch.device("cpu")


def hadamard(width):
    """Return a block-diagonal matrix of orthonormal 64 x 64 Hadamard blocks, built from the definition."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    return torch.block_diag(*[torch.tensor(signs, dtype=torch.float64) / 8] * (width // 64))


@given(st.integers(1, 70), st.integers(1, 200), st.sampled_from(FLOATS), st.booleans(), st.integers(1, 3))
def test_int8_codes_are_the_nearest_to_the_rotated_values(device, outputs, inputs, dtype, gated, count):
    matrix = torch.randn(inputs, outputs * (1 + gated)).to(dtype).T
    with threads(count):
        weight = Packer.for_target(target(device)).pack(matrix, INT8, gated)
    padded = torch.nn.functional.pad(matrix.double(), (0, -inputs % 64))
    rotated = padded @ hadamard(padded.shape[1])
    stored = weight.layout.stored_index(torch.arange(len(matrix), device=device))
    scales = weight.parts["scales"][stored].cpu().double()
    torch.testing.assert_close(scales, rotated.abs().amax(1) / 127, rtol=1e-5, atol=0)
    assert (weight.codes(stored).cpu() - rotated / scales[:, None]).abs().max() < 0.5001


def decode_int4(codes, inputs):
    """Decode rows of int4 codes. Return the block scales, the 16 levels, and each input's index into the levels."""
    blocks = -(-inputs // 64)
    lanes = codes[:, blocks + -blocks % 8 :].view(len(codes), -1, 1, 4).long()
    levels = torch.tensor([-53, -41, -32, -25, -18, -12, -6, 0, 5, 11, 17, 23, 30, 39, 49, 63], dtype=torch.float64)
    indices = torch.cat([lanes % 16, lanes // 16], 2).view(len(codes), blocks, 64)
    return codes[:, :blocks, None].view(torch.int8).double(), levels, indices


@given(st.integers(1, 70), st.sampled_from([1, 64, 100, 576]), st.sampled_from(FLOATS), st.integers(1, 3))
def test_int4_codes_are_the_nearest_levels_to_the_rotated_values(device, outputs, inputs, dtype, count):
    matrix = torch.randn(outputs, inputs).to(dtype)
    with threads(count):
        weight = Packer.for_target(target(device)).pack(matrix, INT4)
    padded = torch.nn.functional.pad(matrix.double(), (0, -inputs % 64))
    scales = weight.parts["scales"][:outputs, None, None].cpu().double()
    rotated = (padded @ hadamard(padded.shape[1])).view(outputs, -1, 64) / scales
    block_scales, levels, indices = decode_int4(weight.codes(torch.arange(outputs, device=device)).cpu(), inputs)
    min_error = (rotated[..., None] - block_scales[..., None] * levels).abs().amin(-1)
    dequantized = block_scales * levels[indices]
    assert ((rotated - dequantized).abs() - min_error).max() <= 1.001  # The row is first rounded to integers.
    expected = ((dequantized * scales).flatten(1) @ hadamard(padded.shape[1]))[:, :inputs]
    assert error(weight.unpack(torch.float32), expected) < 1e-6


def test_int4_is_better_than_any_fixed_scale(device):
    """The best 16 levels for a normal distribution leave a relative error of 0.0975."""
    matrix = torch.randn(64, 1024) * torch.logspace(-3, 3, 64)[:, None]
    errors = (Packer.for_target(target(device)).pack(matrix, INT4).unpack(torch.float32).cpu() - matrix).norm(dim=1)
    assert (errors / matrix.norm(dim=1)).mean() < 0.084


@pytest.mark.parametrize(
    "sizes", [None, torch.zeros(192), 1 + torch.arange(192.0) % 3], ids=["plain", "silent", "balanced"]
)
def test_zero_rows_and_blocks_stay_zero_in_int4(device, sizes):
    matrix = torch.randn(5, 192)
    matrix[1], matrix[:, 64:128] = 0, 0
    unpacked = Packer.for_target(target(device)).pack(matrix, INT4, input_sizes=sizes).unpack(torch.float32)
    assert not unpacked[1].any() and not unpacked[:, 64:128].any() and error(unpacked, matrix.double()) < 0.12


@pytest.mark.parametrize(("format", "mean_centered"), [(INT8, False), (INT8, True), (SPLIT_INT8, False), (INT4, False)])
def test_the_kernel_and_torch_quantize_alike(device, format, mean_centered):
    """The values are integers and powers of two, whose sums are exact in any order."""
    matrix = torch.randint(-99, 99, (75, 150)).float() + 32
    matrix[3], matrix[9] = 0, matrix[9] / 1024
    ours = Packer.for_target(target(device)).pack(matrix, format, mean_centered=mean_centered)
    plain = Packer(device, panels=False).pack(matrix, format, mean_centered=mean_centered)
    differences = (ours.codes(torch.arange(75, device=device)).int() - plain.data).abs()
    assert differences.max() <= mean_centered and differences.sum() <= 3
    torch.testing.assert_close(ours.parts["scales"][:75], plain.parts["scales"], rtol=1e-6 * mean_centered, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", [INT8, INT4], ids=["int8", "int4"])
def test_a_weight_that_is_not_finite_spoils_its_own_row(device, format, value):
    matrix = torch.randn(4, 200)
    matrix[2, 70] = value
    unpacked = Packer.for_target(target(device)).pack(matrix, format).unpack(torch.float32)
    assert unpacked.isfinite().sum(1).tolist() == [200, 200, 0, 200]


@given(
    st.sampled_from([*BY_DTYPE.values(), SPLIT_INT8]),
    st.integers(1, 70),
    st.integers(1, 130),
    st.booleans(),
    st.booleans(),
)
def test_a_change_of_layout_changes_no_value(format, outputs, inputs, gated, panels):
    matrix = torch.randn(outputs * (1 + gated), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_CHUNK", 1)
        first = Packer(CPU, panels).pack(matrix, format, gated, not gated and format is not INT4, torch.rand(inputs))
        second = Packer(CPU, not panels).adopt(first)
    assert second.layout.panels != panels
    assert torch.equal(second[0 : len(matrix)], first[0 : len(matrix)])
    torch.testing.assert_close(second[0 : len(matrix)], first.unpack(torch.float32))
    assert Packer(CPU, panels).adopt(first).data is first.data


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=4), st.data())
def test_stacked_rows_read_as_if_joined(runs, data):
    matrix = torch.randn(20, 7)
    stacked = Stacked([(matrix, range(start, start + count)) for start, count in runs], range(2, 6))
    joined = torch.cat([matrix[start : start + count, 2:6] for start, count in runs])
    start = data.draw(st.integers(0, len(joined) - 1))
    stop = data.draw(st.integers(start + 1, len(joined)))
    assert stacked.shape == joined.shape and torch.equal(stacked[start:stop], joined[start:stop])
