"""Sizes on both sides of the CUDA kernels' own thresholds. The tables in tests/ops run on them too."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.ops import LayerNormOp, MaskOp, RMSNormOp, SoftmaxOp
from inference.ops.plan import gpu_product, sdpa
from inference.ops.plan.attention import AttentionOp
from inference.ops.plan.heads import AttentionParams, Heads
from inference.ops.plan.linear import LinearOp
from inference.ops.plan.sample_batch import LogitBias, SampleSettings
from inference.weights.formats import FP32
from inference.weights.precision import Precision

from ..ops import test_attention, test_linear, test_moe, test_sample
from ..ops.steps import CACHE_FORMATS, FLOATS, FORMATS, error, int8_slots, step_of, step_with, target
from . import emulator

NARROW_FORMATS = FORMATS[1:]

WIDTHS = [5, 520, 1031, 4096, 16391]  # Part of a warp, several warps, misaligned rows, and more than registers hold.


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax_in_teams_of_every_size(cuda, dtype):
    for width in WIDTHS:
        x, mask = torch.randn(2, 1, 1, 2, width).to(dtype)
        mask[..., 1::7] = -torch.inf
        future = torch.ones(2, width, dtype=torch.bool).triu(width - 1)
        expected = (x.double() * 2 + mask).masked_fill(future, -torch.inf).softmax(-1)
        actual = SoftmaxOp()(x.to(cuda), mask.to(cuda), triangular=True, layer_scale=2.0)
        assert error(actual, expected) < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norms_in_teams_of_every_size(cuda, dtype):
    for width in WIDTHS:
        x, gain = (torch.randn(2, width) + 3).to(dtype), torch.randn(width).to(dtype)
        for op, shift, y in (LayerNormOp(), [None], x - x.double().mean(1, True)), (RMSNormOp(), [], x.double()):
            expected = y / (y.square().mean(1, True) + 1e-5).sqrt() * gain
            assert error(op(x.to(cuda), gain.to(cuda), *shift, 1e-5), expected) < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_masks_end_with_their_rows(cuda, dtype):
    for width in 16, 19:
        x, mask = torch.randn(3, width).to(cuda, dtype), torch.rand(width, device=cuda) < 0.5
        assert torch.equal(MaskOp()(x, mask, 2.0), x.masked_fill(mask, 2.0))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_gemv_is_right_for_wide_inputs_and_several_rows(cuda, dtype, monkeypatch):
    monkeypatch.setattr(gpu_product, "MAX_GEMV_ROWS", 8)
    test_linear.check(cuda, dtype, 1, 4200, 139, norm="layer", extras=True)
    test_linear.check(cuda, dtype, 6, 2100, 70, norm="rms", activation="silu", gated=True, extras=True)


@pytest.mark.parametrize("dtype", NARROW_FORMATS, ids=str)
def test_tensor_cores_in_every_height_of_tile_and_split_of_the_inputs(cuda, dtype, monkeypatch):
    monkeypatch.delattr(LinearOp, "_through_cublas")
    for rows, inputs, outputs in (
        (2, 4200, 9),
        (8, 64, 131),
        (9, 2100, 70),
        (17, 700, 139),
        (33, 1100, 5),
        (64, 300, 600),
    ):
        gated = rows % 2 == 0
        test_linear.check(cuda, dtype, rows, inputs, outputs, "layer", "gelu", gated=gated, extras=True)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_products_on_both_sides_of_cublas(cuda, dtype):
    for rows in 65, gpu_product.MAX_QUANTIZED_MMA_ROWS + 1:
        test_linear.check(cuda, dtype, rows, 130, 37, norm="rms", activation="silu", gated=True, extras=True)
    test_linear.check(cuda, dtype, gpu_product.MAX_QUANTIZED_MMA_ROWS + 1, 2100, 130)  # On the CPU, in two chunks.


@pytest.mark.parametrize("dtype", NARROW_FORMATS, ids=str)
@pytest.mark.parametrize("capacity", [32, 512])
def test_rows_of_any_size_keep_their_precision_and_do_not_mix(cuda, dtype, capacity):
    matrix, x = torch.randn(20, 128).bfloat16().float(), torch.full((capacity, 128), torch.nan)
    x[:6] = torch.randn(6, 128) * torch.tensor([1e-30, 1e-7, 1, 1e7, 1e30, torch.inf])[:, None]
    x[6], out = 0, torch.full((capacity, 20), 7.0, device=cuda)
    weight = test_linear.packed(matrix, None, dtype, cuda)
    LinearOp(target(cuda))(x.to(cuda), weight, out, step=step_with(7, cuda, capacity))
    expected = x[:5].double() @ test_linear.held(matrix, weight).double().T
    assert max(map(error, out[:5] * 1e5, expected * 1e5)) < test_linear.TOLERANCE[dtype]
    assert not out[5].isfinite().any() and (out[6] == 0).all() and (out[7:] == 7).all()


@pytest.mark.parametrize("dtype", NARROW_FORMATS, ids=str)
def test_experts_on_the_tensor_cores(cuda, dtype):
    for tokens in 2, 13, 30, 150:
        logits = torch.randn(tokens, 6) + torch.tensor([3, 0, -50, 0, 0, 1])  # One is crowded, and one gets nothing.
        test_moe.check(cuda, dtype, logits, 2, width=70)


@pytest.mark.emulated
@pytest.mark.parametrize("architecture", [70, 75])
@pytest.mark.parametrize("dtype", NARROW_FORMATS, ids=str)
def test_old_gpus_use_tensor_cores_only_for_formats_that_they_support(emulated, architecture, dtype):
    with emulator.schedule(architecture=architecture):
        test_linear.check(emulated, dtype, 20, 300, 40, norm="rms", gated=True, extras=True)
        test_moe.check(emulated, dtype, torch.randn(9, 4), 2)
        if dtype in CACHE_FORMATS:
            test_attention.check(emulated, dtype, Heads(2, 1, 64, 2), [(0, 5, 70)])
        ran = " ".join(name for name, launched in emulator.kernels().items() if launched)
    on_tensor_cores = architecture == 75 and dtype != torch.bfloat16
    assert ("mma_kernel" in ran) == on_tensor_cores
    assert ("TensorCores" in ran) == (on_tensor_cores and dtype in CACHE_FORMATS)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_wide_inputs_pass_through_shared_memory_in_slices(cuda, dtype, monkeypatch):
    monkeypatch.setattr(gpu_product, "MAX_GEMV_ROWS", 8)
    # The emulator's shared memory holds four rows of 4,032 inputs, or one of 16,128. An H100's holds four of 14,464.
    test_linear.check(cuda, dtype, 2, 4032, 5)
    test_linear.check(cuda, dtype, 2, 4033, 5, norm="layer")
    test_linear.check(cuda, dtype, 7, 4096, 131, norm="rms", activation="silu", gated=True, extras=True)
    test_linear.check(cuda, dtype, 3, 15001, 19, extras=True)
    test_linear.check(cuda, dtype, 1, 16200, 139, norm="layer", activation="gelu", extras=True)


@pytest.mark.parametrize("gemv_rows", [1, 8])
def test_every_slice_adds_to_a_mean_centered_heads_mean(cuda, gemv_rows, monkeypatch):
    monkeypatch.setattr(gpu_product, "MAX_GEMV_ROWS", gemv_rows)
    x, matrix = torch.randn(3, 15000), torch.randn(9, 15000) + 30 * torch.randn(15000)
    out = torch.empty(3, 9, device=cuda)
    LinearOp(target(cuda))(x.to(cuda), test_linear.packed(matrix, None, torch.int8, cuda, mean_centered=True), out)
    expected = x.double() @ matrix.double().T
    assert (out.cpu() - expected).norm() < 0.02 * (expected - expected.mean(1, keepdim=True)).norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_keys_split_over_blocks(cuda, dtype):
    test_attention.check(cuda, dtype, Heads(6, 1, 64, 6), [(3, 700, 1)], alibi=True)
    test_attention.check(cuda, dtype, Heads(1, 1, 256, 1), [(0, 130, 1), (1, 20, 1)])
    test_attention.check(cuda, dtype, Heads(3, 2, 20, 4, 3), [(0, 400, 1)], window=260)


LONG_STEPS = {
    "causal": ([(0, 0, 70), (3, 0, 90), (0, 0, 5), (1, 9, 1)], {}),
    "after a cache": ([(2, 45, 128), (0, 40, 100)], {"alibi": True}),
    "windowed": ([(0, 0, 150)], {"window": 8}),
    "even encoder": ([(0, 0, 50), (2, 0, 50), (0, 0, 50)], {"causal": False}),
    "ragged encoder": ([(0, 0, 50), (2, 0, 40), (0, 0, 60)], {"causal": False}),
    "many decoding rows": ([(0, 2, 1)] * 128, {}),
}


@pytest.mark.parametrize("case", LONG_STEPS)
def test_long_steps_need_neither_sdpa_nor_a_copy_of_the_keys(cuda, case, monkeypatch):
    monkeypatch.delattr(sdpa, "attend")
    sequences, options = LONG_STEPS[case]
    for dtype in torch.float32, torch.bfloat16:
        test_attention.check(cuda, dtype, Heads(3, 2, 16, 2, 1), sequences, **options)


@pytest.mark.parametrize("dtype", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize("size", [64, 65, 128, 250, 256])
def test_tiles_of_every_width(cuda, dtype, size):
    test_attention.check(cuda, dtype, Heads(2, 1, size, 2), [(3, 60, 67)], window=90)


@pytest.mark.parametrize("dtype", CACHE_FORMATS, ids=str)
def test_attention_with_few_tiles_splits_their_keys(cuda, dtype):
    test_attention.check(cuda, dtype, Heads(2, 1, 24, 2), [(70, 1100, 9), (0, 600, 70), (0, 0, 12)], alibi=True)
    test_attention.check(cuda, dtype, Heads(1, 1, 136, 1), [(0, 1500, 20)], window=70, decoded=0)


def test_a_long_sequence_among_short_ones_splits_its_keys(cuda):
    test_attention.check(
        cuda, torch.float32, Heads(2, 1, 16, 2), [*[(0, 3, 1)] * 20, (0, 900, 1), (0, 300, 2)], decoded=23
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_more_experts_than_a_warp_has_lanes(cuda, dtype):
    test_moe.check(cuda, dtype, torch.randn(11, 70) + 3 * (torch.arange(70) % 23 == 0), 3, width=16, inner=8)


def test_an_int8_cache_takes_queries_and_values_past_the_range_of_fp16(cuda):
    sizes = torch.logspace(-9, 9, 150)[:, None]  # The values' unit grows with every tile.
    (keys, exact_keys), (values, exact_values) = (
        int8_slots(torch.randn(1, 1, 150, 32) * magnitude) for magnitude in (1e-8, sizes)
    )
    step = step_of([(0, 0, 0, 0, slot, 0, 150) for slot in range(20)], cuda, cache=(keys.to(cuda), values.to(cuda)))
    qkv, out = torch.randn(20, 96) * 1e8, torch.empty(20, 32, device=cuda)
    precision, rules = Precision(FP32, torch.float32), AttentionParams(0.2)
    AttentionOp(target(cuda))(step, 0, Heads(1, 1, 32, 1), qkv.to(cuda), precision, rules, out)
    expected = (0.2 * qkv[:, :32].double() @ exact_keys[0, 0].T).softmax(1) @ exact_values[0, 0]
    assert error(out, expected) < test_attention.TOLERANCE[torch.int8]


def test_a_mixed_step_gives_each_token_to_one_kernel(cuda):
    sequences = [(0, 300, 1), (0, 70, 12), (0, 5, 8), (0, 63, 9), (0, 0, 65)]
    test_attention.check(cuda, torch.float16, Heads(2, 1, 32, 2), sequences, decoded=13, cap=3.0, reach=9)


def test_heads_too_wide_for_the_kernels_go_to_sdpa(cuda):
    test_attention.check(cuda, torch.float32, Heads(2, 1, 264, 2), [(0, 5, 1)])


@pytest.mark.parametrize("vocabulary", [700, 4099])
def test_sampling_among_many_equal_logits(cuda, vocabulary):
    logits = (torch.randn(vocabulary) * 8).round() / 4
    logits[300] = 50
    check_sampling(cuda, logits, SampleSettings(temperature=1.2, top_k=90, top_p=0.8, banned_ids=(300,)))


@given(
    st.sampled_from([5, 4096, 4097, 13000]),
    st.sampled_from([0, 1e-5, 0.3, 4, 60]),
    st.builds(
        lambda *fields: SampleSettings(0.0, *fields),
        st.sampled_from([0.05, 1.0, 30.0]),
        st.sampled_from([0, 1, 50, 4500]),
        st.sampled_from([1.0, 0.9173, 0.0117]),
        st.sampled_from([0.0, 0.02]),
    ),
)
def test_sampling_over_several_blocks_however_the_bins_fill(cuda, vocabulary, spread, sampling):
    check_sampling(cuda, torch.randn(vocabulary) * spread, sampling)


def test_logits_are_processed_over_several_blocks(cuda):
    test_sample.check_processing(cuda, vocabulary=4500, seed=0)
    reversed_biases = SampleSettings(
        bias=LogitBias({token: token for token in range(4499, -1, -1)}), num_top_logprobs=0
    )
    assert test_sample.pick(torch.zeros(1, 4500), reversed_biases, [0], cuda) == [4499]


def check_sampling(cuda, logits, sampling):
    parts = [part for part in test_sample.intervals(logits.tolist(), sampling) if part[2] - part[1] > 2e-5]
    probes = [parts[len(parts) // 2], parts[-1]]
    uniform = [stop - (stop - start) / 10 for _, start, stop in probes]
    assert test_sample.pick(logits.expand(2, -1), sampling, uniform, cuda) == [token for token, *_ in probes]
