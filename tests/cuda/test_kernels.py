"""Sizes on both sides of the CUDA kernels' own thresholds. The tables in tests/ops run on them too."""

import pytest
import torch

from inference.ops import LayerNormOp, MaskOp, RMSNormOp, SoftmaxOp
from inference.ops.plan import attention, sdpa
from inference.ops.plan.heads import Heads
from inference.ops.plan.linear import LinearOp
from inference.ops.plan.sample import Sampling
from inference.runtime.plan import GRAPH_ROWS

from ..ops import test_attention, test_linear, test_sample
from ..ops.steps import FLOATS, FORMATS, error, target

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
def test_products_with_several_stretches_and_rounds(cuda, dtype):
    test_linear.check(cuda, dtype, 1, 4200, 139, norm="layer", extras=True)
    test_linear.check(cuda, dtype, 6, 2100, 70, norm="rms", activation="silu", gated=True, extras=True)
    test_linear.check(cuda, dtype, 17, 2100, 530, norm="layer", activation="gelu", gated=True, extras=True)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_wide_inputs_pass_through_shared_memory_in_slices(cuda, dtype, monkeypatch):
    monkeypatch.delattr(LinearOp, "_through_cublas")
    # The emulator's shared memory holds four rows of 4,032 inputs, or one of 16,128. An H100's holds four of 14,464.
    test_linear.check(cuda, dtype, 2, 4032, 5)
    test_linear.check(cuda, dtype, 2, 4033, 5, norm="layer")
    test_linear.check(cuda, dtype, 7, 4096, 131, norm="rms", activation="silu", gated=True, extras=True)
    test_linear.check(cuda, dtype, 3, 15001, 19, extras=True)
    test_linear.check(cuda, dtype, 1, 16200, 139, norm="layer", activation="gelu", extras=True)


def test_every_slice_adds_to_a_conditioned_heads_mean(cuda):
    x, matrix = torch.randn(3, 15000), torch.randn(9, 15000) + 30 * torch.randn(15000)
    out = torch.empty(3, 9, device=cuda)
    LinearOp(target(cuda))(x.to(cuda), test_linear.packed(matrix, None, torch.int8, cuda, conditioned=True), out)
    expected = x.double() @ matrix.double().T
    assert (out.cpu() - expected).norm() < 0.02 * (expected - expected.mean(1, keepdim=True)).norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_keys_split_over_blocks(cuda, dtype):
    test_attention.check(cuda, dtype, Heads(6, 1, 64, 6), [(3, 700, 1)], alibi=True)
    test_attention.check(cuda, dtype, Heads(1, 1, 256, 1), [(0, 130, 1), (1, 20, 1)])
    test_attention.check(cuda, dtype, Heads(3, 2, 20, 4, 3), [(0, 400, 1)], window=260)


LONG_STEPS = {
    "causal": ([(0, 0, 70), (3, 0, 90), (0, 0, 5), (1, 9, 1)], {}),
    "after a cache": ([(2, 45, GRAPH_ROWS), (0, 40, 100)], {"alibi": True}),
    "windowed": ([(0, 0, 150)], {"window": 8}),
    "even encoder": ([(0, 0, 50), (2, 0, 50), (0, 0, 50)], {"causal": False}),
    "ragged encoder": ([(0, 0, 50), (2, 0, 40), (0, 0, 60)], {"causal": False}),
    "many decoding rows": ([(0, 2, 1)] * GRAPH_ROWS, {}),
}


@pytest.mark.parametrize("case", LONG_STEPS)
def test_long_steps_choose_sdpa_or_the_kernel(cuda, case, monkeypatch):
    monkeypatch.setattr(sdpa, "_MASKED_QUERIES", 64)
    calls, attend = [], sdpa.attend
    monkeypatch.setattr(sdpa, "attend", lambda *args: calls.append(attend(*args)))
    sequences, options = LONG_STEPS[case]
    for dtype in torch.float32, torch.bfloat16:
        test_attention.check(cuda, dtype, Heads(3, 2, 16, 2, 1), sequences, **options)
    assert bool(calls) == (case != "many decoding rows")


def test_heads_too_wide_for_the_kernel_go_to_sdpa(cuda):
    test_attention.check(cuda, torch.float32, Heads(2, 1, 264, 2), [(0, 5, 1)])


def test_sdpa_gives_zeros_to_a_token_with_no_key(cuda, monkeypatch):
    monkeypatch.setattr(attention, "GRAPH_ROWS", 0)
    test_attention.test_a_token_with_no_key_gets_zeros(20, cuda)


@pytest.mark.parametrize("vocabulary", [700, 4099])
def test_sampling_among_many_equal_logits(cuda, vocabulary):
    logits = (torch.randn(vocabulary) * 8).round() / 4
    logits[300] = 50
    sampling = Sampling(1.2, top_k=90, top_p=0.8, banned=(300,))
    parts = test_sample.intervals(logits.tolist(), sampling)
    probes = [parts[len(parts) // 2], parts[-1]]
    uniform = [stop - (stop - start) / 10 for _, start, stop in probes]
    assert test_sample.pick(logits.expand(2, -1), sampling, uniform, cuda) == [token for token, *_ in probes]
