import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.weights import layout
from inference.weights.formats import BY_DTYPE, INT8
from inference.weights.packed import Packer
from inference.weights.source import Stacked

from ..ops.exact import FLOATS, threads
from ..ops.steps import FORMATS, target

CPU = torch.device("cpu")


def hadamard(width):
    """Orthonormal blocks of 64, from the definition."""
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


@pytest.mark.parametrize("conditioned", [False, True])
def test_the_kernel_and_torch_quantize_alike(device, conditioned):
    """Integers and powers of two, whose sums are exact in any order."""
    matrix = torch.randint(-99, 99, (75, 150)).float() + 32
    matrix[3], matrix[9] = 0, matrix[9] / 1024
    ours = Packer.for_target(target(device)).pack(matrix, INT8, conditioned=conditioned)
    plain = Packer(device, panels=False).pack(matrix, INT8, conditioned=conditioned)
    differences = (ours.codes(torch.arange(75, device=device)).int() - plain.data).abs()
    assert differences.max() <= conditioned and differences.sum() <= 3
    torch.testing.assert_close(ours.parts["scales"][:75], plain.parts["scales"], rtol=1e-6 * conditioned, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_row(device, value):
    matrix = torch.randn(4, 200)
    matrix[2, 70] = value
    unpacked = Packer.for_target(target(device)).pack(matrix, INT8).unpack(torch.float32)
    assert unpacked.isfinite().sum(1).tolist() == [200, 200, 0, 200]


@given(st.sampled_from(FORMATS), st.integers(1, 70), st.integers(1, 130), st.booleans(), st.booleans())
def test_a_change_of_layout_changes_no_value(dtype, outputs, inputs, gated, panels):
    matrix = torch.randn(outputs * (1 + gated), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_CHUNK", 1)
        first = Packer(CPU, panels).pack(matrix, BY_DTYPE[dtype], gated, conditioned=not gated)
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
