from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.weights import file, regrouping
from inference.weights.groupwise import VARIANTS
from inference.weights.lazy import LazyMatrix
from inference.weights.packed import Packer
from inference.weights.prequantized import FP4_LEVELS, IQ4_LEVELS, Scheme, round_to_8_bits
from inference.weights.quantized import INT8
from inference.weights.selection import Selection
from inference.weights.source import Stacked
from inference.weights.store import WeightStore
from inference.weights.summary import format_lines

from .random_codes import RandomCodes, regrouped, stacked

CPU = torch.device("cpu")
Q4_0, Q4_K, Q5_0 = Scheme("Q4_0", 4, 32), Scheme("Q4_K", 4, 32, True), Scheme("Q5_0", 5, 32)
Q6_K, Q8_0, AWQ = Scheme("Q6_K", 6, 16), Scheme("Q8_0", 8, 32), Scheme("AWQ", 4, 128, True)
IQ4, NVFP4 = Scheme("IQ4_NL", 4, 32, table=IQ4_LEVELS), Scheme("NVFP4", 4, 16, table=FP4_LEVELS)


def format_for(matrix, columns=None):
    return regrouped(matrix, Packer(CPU, True), columns=columns).format


def assert_holds(weight, expected):
    torch.testing.assert_close(weight.unpack(torch.float32).double(), expected, rtol=2e-7, atol=1e-8)


@given(st.sampled_from(VARIANTS), st.integers(1, 40), st.integers(1, 200), st.booleans(), st.booleans())
def test_every_variant_keeps_its_weights_in_both_layouts(format, rows, inputs, gated, panels):
    matrix = RandomCodes(format.scheme, 2 * rows, inputs)
    weight = regrouping.pack_pieces(
        [regrouping.Piece([(matrix, range(2 * rows))], format)], None, Packer(CPU, panels), gated
    )
    assert_holds(weight, matrix.weights)
    assert_holds(Packer(CPU, not panels).adopt(weight), matrix.weights)


@pytest.mark.parametrize(
    ("schemes", "name"),
    [
        ([Q4_0], "q4_g32"),
        ([AWQ], "q4_g64_offset"),
        ([replace(AWQ, group=300)], "q4_g64_offset"),
        ([Scheme("Q2_K", 2, 16, True)], "q4_g16_offset"),
        ([NVFP4], "q6_g16"),
        ([Q4_K, Q5_0], "q5_g32_offset"),
        ([Q4_K, Q6_K], "q6_g16_offset"),
        ([Q5_0, Q8_0, IQ4], "q8_g32"),
        ([Q4_K, Q8_0, Q6_K], "q8_g16_offset"),
    ],
)
def test_interleaved_matrices_take_the_smallest_format_that_holds_them_all(schemes, name):
    parts = [RandomCodes(scheme, 20, 300) for scheme in schemes]
    weight = regrouped(stacked(*parts), Packer(CPU, True))
    assert weight.format.name == name
    assert_holds(weight, torch.cat([part.weights for part in parts]))


def test_a_floating_part_is_rounded_to_8_bits_and_leaves_the_others_exact():
    codes, floats = RandomCodes(Q4_0, 8, 96), torch.randn(8, 96)
    assert not regrouping.is_quantized(stacked(floats))
    values = regrouped(stacked(codes, floats), Packer(CPU, True)).unpack(torch.float32)
    assert torch.equal(values[:8].double(), codes.weights)
    assert (values[8:] - floats).norm() < 0.007 * floats.norm()


@pytest.mark.parametrize("columns", [range(128, 256), range(96, 160), range(16, 100)], ids=str)
def test_a_shard_of_the_columns_keeps_its_codes_also_from_a_packed_folder(columns):
    matrix, packer = RandomCodes(AWQ, 40, 256), Packer(CPU, True)
    for source in matrix, regrouped(matrix, packer):
        assert_holds(regrouped(source, packer, columns=columns), matrix.weights[:, columns.start : columns.stop])


def test_what_no_variant_holds_is_rounded_to_int8():
    first, second = (RandomCodes(AWQ, 8, 256, torch.randperm(256)) for _ in range(2))
    cases = (RandomCodes(AWQ, 8, 256), range(100, 200)), (first, range(128)), (stacked(first, second), None)
    for matrix, columns in cases:
        with pytest.warns(UserWarning, match="cannot keep their codes"):
            assert format_for(matrix, columns) is INT8


@pytest.mark.parametrize("size", [1e-30, 1e30, 0])
def test_scales_outside_the_range_of_fp16_are_kept(size):
    matrix = RandomCodes(Q4_K, 4, 64)
    size = size and 2.0 ** torch.tensor(size).log2().round().item()
    matrix.stored.scales.mul_(size), matrix.stored.offsets.mul_(size)
    torch.testing.assert_close(
        regrouped(matrix, Packer(CPU, True)).unpack(torch.float32).double(), matrix.weights * size, rtol=2e-7, atol=0
    )


def test_reordered_inputs_are_saved_and_checked():
    matrix = RandomCodes(AWQ, 8, 256, torch.randperm(256))
    record, tensors = file.matrix_tensors("m", regrouped(matrix, Packer(CPU, False)))
    assert_holds(file.take_matrix("m", record, dict(tensors)), matrix.weights)
    tensors["m.order"][0] = 256
    with pytest.raises(ValueError, match="not a permutation"):
        file.take_matrix("m", record, tensors)


def test_large_8_bit_floats_stay_exact_in_8_bit_groups():
    values = (torch.randn(16, 100) * 100).to(torch.float8_e4m3fn).float()
    rounded = round_to_8_bits(values, 32, power_of_two=True).dequantize(Q8_0)
    largest = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) for part in values.split(32, 1)], 1)
    assert ((rounded == values) | (values.abs() < largest / 8)).all()
    assert (rounded - values).norm() < 0.005 * values.norm()  # FP8 itself rounds by 0.026.


def test_a_lazy_matrix_reads_like_a_tensor():
    matrix = RandomCodes(Q4_0, 10, 64)
    lazy, expected, index = LazyMatrix(matrix, torch.float32), matrix.weights.float(), torch.tensor([[3, 9], [3, -1]])
    for read in (lambda x: x[:], lambda x: x[2:5], lambda x: x[index], lambda x: x.t()[5], lambda x: x.T + 1):
        assert type(read(lazy)) is torch.Tensor
        assert torch.equal(read(lazy), read(expected))


def mixed_matrix():
    """Return three parts with rows that fill no panel, and all their weights."""
    parts = RandomCodes(Q4_K, 50, 128), RandomCodes(Q6_K, 9, 128), torch.randn(3, 128)
    return stacked(*parts), torch.cat([parts[0].weights, parts[1].weights, parts[2]])


def test_consecutive_matrices_keep_formats_of_their_own_when_saved_and_sharded():
    matrix, expected = mixed_matrix()
    record, tensors = file.matrix_tensors("m", regrouped(matrix, Packer(CPU, False), can_split=True))
    weight = file.take_matrix("m", record, tensors)
    assert not tensors
    assert_holds(weight, expected)
    store = WeightStore(None, None, {f"layers.{layer}.qkv": weight for layer in (0, 1, 2, 4)})
    assert format_lines([store]) == ["Q4_K as q4_g32_offset, Q6_K as q6_g16, float as fp32: layers.{0-2,4}.qkv"]
    shard = Stacked([(weight, range(41, 62, 2))])
    assert_holds(regrouped(shard, Packer(CPU, True), can_split=True), expected[41:62:2])


@pytest.mark.parametrize("rows", [[51, 55], [61, 0, 52]])
def test_rows_of_a_mixed_matrix_are_selected(rows):
    matrix, expected = mixed_matrix()
    weight = regrouped(matrix, Packer(CPU, True), can_split=True)
    assert_holds(Selection.of(weight, torch.tensor(rows)), expected[rows])
    torch.testing.assert_close(weight.gather(torch.tensor(rows)), expected[rows].float())
