import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inference import InferenceConfig
from inference.ops import MaskOp, SoftmaxOp

from .exact import (
    FLOATS,
    assert_rounded_once,
    broadcast_shapes,
    each_float,
    each_layout,
    floats,
    layouts,
    softmax64,
    threads,
    widths,
)


def scores(device, *shape, dtype=torch.float32):
    return (3 * torch.randn(shape)).to(device, dtype)


@each_float
@pytest.mark.parametrize("lowest", [False, True], ids=["-inf", "minimum"])
def test_a_query_with_every_key_masked_is_zero(device, dtype, lowest):
    x = scores(device, 2, 4, 32, 32, dtype=dtype)
    mask = torch.zeros(2, 1, 32, 32, dtype=dtype, device=device)
    mask[1, 0, 5] = torch.finfo(dtype).min if lowest else -torch.inf
    got = SoftmaxOp()(x, mask)
    assert not got[1, :, 5].any()
    sums = got.double().sum(-1)
    sums[1, :, 5] = 1
    assert (sums - 1).abs().max() <= 4 * torch.finfo(dtype).eps
    assert_rounded_once(got, softmax64(x, mask))


@each_float
@pytest.mark.parametrize("keys", [1, 7, 24, 129, 4096, 16385, 70000])
def test_any_length_matches_float64(device, dtype, keys):
    x = scores(device, 1, 1, 2, keys, dtype=dtype)
    got = SoftmaxOp()(x)
    assert got.dtype == dtype
    assert_rounded_once(got, softmax64(x))


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "keys"), [*((dtype, 160) for dtype in FLOATS), (torch.float32, 176)])
def test_an_output_larger_than_the_cpu_cache_matches_float64(device, dtype, keys):
    head = scores(device, 1, 1, 170, keys, dtype=dtype)
    x = head.expand(2**25 // head.nbytes + 1, -1, -1, -1)
    got = SoftmaxOp()(x, None, None, True, False, True, 70)
    assert_rounded_once(got[:1], softmax64(head, causal=True, window=70))
    assert torch.equal(got, got[:1].expand_as(got))


@each_float
def test_every_distance_from_the_largest_score_matches_float64(device, dtype):
    x = torch.zeros(1, 1, 5000, 2, dtype=dtype, device=device)
    mask = torch.linspace(0, -100, 5000, device=device)[:, None] * torch.tensor([0, 1], device=device)
    assert_rounded_once(SoftmaxOp()(x, mask[None, None]), softmax64(x, mask))


@each_float
def test_a_row_does_not_depend_on_its_neighbours(device, dtype):
    x, op = scores(device, 1, 1, 300, 70, dtype=dtype), SoftmaxOp()
    assert torch.equal(op(x)[:, :, 3:], op(x[:, :, 3:]))


def test_the_triangle_is_aligned_to_the_last_key(device):
    got = SoftmaxOp()(torch.zeros(1, 1, 2, 5, device=device), triangular=True)
    assert_rounded_once(got[0, 0], torch.tensor([[0.25] * 4 + [0], [0.2] * 5], dtype=torch.float64))


def test_queries_before_the_first_key_are_zero(device):
    got = SoftmaxOp()(torch.zeros(1, 1, 4, 2, device=device), triangular=True)
    assert got[0, 0].tolist() == [[0, 0], [0, 0], [1, 0], [0.5, 0.5]]


@pytest.mark.parametrize(("keys", "window"), [(8, 4), (512, 256), (8, 2**62)])
def test_the_window_counts_the_query_itself(device, keys, window):
    x = torch.zeros(1, 1, keys, keys, device=device)
    got = SoftmaxOp()(x, None, None, True, False, True, window)[0, 0]
    assert (got > 0).sum(-1).tolist() == [min(i + 1, window) for i in range(keys)]
    assert not got.triu(1).any()
    assert_rounded_once(got, softmax64(x, causal=True, window=window)[0, 0])


@pytest.mark.parametrize("absent", [None, torch.empty(1), torch.empty(0)], ids=["none", "one", "empty"])
def test_the_scale_applies_with_no_other_option(device, absent):
    x = scores(device, 2, 3, 4, 9)
    got = SoftmaxOp()(x, absent, absent, False, True, False, 1, True, 0.5, 0)
    assert_rounded_once(got, (0.5 * x.double()).softmax(-1))


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("heads", [12, -1])
def test_a_rank_reads_its_own_alibi_heads(device, samples, heads):
    x, alibi = scores(device, 2, 12, 3, 10), scores(device, samples * 12, 1, 10)
    op = SoftmaxOp(InferenceConfig(heads=heads, mp_size=2))
    assert op.num_attention_heads_per_partition == (6 if heads > 0 else 0)
    got = op(x[:, 6:], None, alibi, True, layer_scale=0.5, head_offset=6)
    assert_rounded_once(got, softmax64(x, None, alibi.view(samples, 12, 1, 10), 0.5, True)[:, 6:])


@each_float
def test_a_hidden_key_loses_to_very_low_scores(device, dtype):
    config = InferenceConfig(dtype=dtype)
    mask = MaskOp(config).attention(torch.tensor([[True, False, True]], device=device), 1)
    got = SoftmaxOp(config)(torch.full((1, 1, 1, 3), -20000, dtype=dtype, device=device), mask)
    assert got.flatten().tolist() == [0.5, 0, 0.5]


def test_a_large_mask_value_is_only_added(device):
    x = torch.tensor([0.0, -20000.0, 0.0, 0.0], device=device).view(2, 1, 1, 2)
    mask = torch.tensor([[-10000.0, 0.0], [-1e30, -1e30]], device=device)
    assert SoftmaxOp()(x, mask).flatten().tolist() == [1, 0, 0.5, 0.5]


def test_fp16_logits_beyond_fp16_stay_finite(device):
    x = torch.full((1, 1, 2, 4), 60000, dtype=torch.float16, device=device)
    assert (SoftmaxOp()(x, layer_scale=8.0) == 0.25).all()


@each_float
@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf])
def test_only_a_visible_nan_spoils_its_row(device, dtype, bad_value):
    x, mask = scores(device, 1, 1, 70, 70, dtype=dtype), torch.zeros(1, 70, device=device)
    x[0, 0, 20, 21] = x[0, 0, 60, 19] = x[0, 0, 41, 30] = x[0, 0, 42, 31] = bad_value
    mask[0, 30] = -torch.inf
    got = SoftmaxOp()(x, mask, None, True, False, True, 40)[0, 0]
    assert got.isnan().any(-1).nonzero().tolist() == [[42]]
    assert got[42].isnan().all()


def test_scores_of_minus_infinity_count_as_excluded(device):
    x = torch.tensor([[-torch.inf, 1], [-torch.inf, -torch.inf]], device=device).view(1, 1, 2, 2)
    assert SoftmaxOp()(x).flatten().tolist() == [0, 1, 0, 0]


@settings(max_examples=50)
@given(data=st.data(), dtype=floats, keys=widths, causal=st.booleans(), window=st.none() | st.integers(1, 70))
def test_any_mix_of_options_and_layouts_matches_float64(device, data, dtype, keys, causal, window):
    draw, any_float = data.draw, st.sampled_from([*FLOATS, torch.float64])
    batch, heads, queries = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 5, 19, 40]))
    x = draw(layouts)(scores(device, batch, heads, queries, keys, dtype=dtype))
    mask = full_mask = alibi = full_alibi = None
    if draw(st.booleans()):
        shape = draw(st.just([batch, keys]) | broadcast_shapes(x.shape))
        mask = scores(device, *shape, dtype=draw(any_float))
        mask[mask < -2] = draw(st.sampled_from([-torch.inf, torch.finfo(mask.dtype).min]))
        mask = draw(layouts)(mask)
        full_mask = mask if mask.ndim == 4 else mask[:, None, None]
    if draw(st.booleans()):
        full_alibi = scores(device, draw(st.sampled_from([1, batch])), heads, 1, keys, dtype=draw(any_float))
        alibi = draw(layouts)(full_alibi.flatten(0, 1))
    scale = draw(st.sampled_from([1.0, 0.125, -0.5, 0.0]))
    exact, before = softmax64(x, full_mask, full_alibi, scale, causal, window), x.clone()
    out = draw(st.sampled_from([None, x, draw(layouts)(torch.zeros_like(x))]))
    got = SoftmaxOp()(x, mask, alibi, causal, False, window is not None, window, False, scale, 0, out=out)
    assert got is out or (out is None and got.is_contiguous())
    assert out is x or torch.equal(x, before)
    assert_rounded_once(got, exact)


@each_layout
def test_a_layout_changes_no_bit(device, layout):
    x, op = scores(device, 2, 3, 5, 37), SoftmaxOp()
    assert torch.equal(op(layout(x), triangular=True), op(x, triangular=True))


@pytest.mark.parametrize("shape", [(1, 3, 1, 20), (2, 1, 5, 1)])
def test_expanded_scores_match_float64(device, shape):
    x = scores(device, *shape).expand(2, 3, 5, 20)
    assert_rounded_once(SoftmaxOp()(x, x, triangular=True), softmax64(x, x, causal=True))


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_empty_scores_keep_their_shape(device, shape):
    x = torch.empty(shape, device=device)
    assert SoftmaxOp()(x, torch.zeros(shape[0], shape[3], device=device), triangular=True).shape == shape


def test_out_may_overlap_an_input(device):
    memory, x = scores(device, 1, 1, 9, 20), scores(device, 1, 1, 9, 20)
    exact = softmax64(memory[:, :, :8])
    assert_rounded_once(SoftmaxOp()(memory[:, :, :8], out=memory[:, :, 1:]), exact)
    exact = softmax64(x, memory[:, :, :1])
    assert_rounded_once(SoftmaxOp()(x, memory[:, :, :1], out=memory), exact)


def test_the_thread_count_changes_no_bit(device):
    x, mask, op = scores(device, 2, 3, 47, 130), scores(device, 2, 130), SoftmaxOp()
    with threads(1):
        alone = op(x, mask, triangular=True)
    with threads(3):
        assert torch.equal(op(x, mask, triangular=True), alone)


def test_an_int8_config_runs_the_floating_kernels(device):
    x = scores(device, 1, 2, 3, 9, dtype=torch.float16)
    assert_rounded_once(SoftmaxOp(InferenceConfig(dtype="int8"))(x), softmax64(x))


def test_gradients_reach_every_input_and_hold_no_nan(device):
    x, mask, alibi = scores(device, 2, 2, 4, 3), scores(device, 2, 3), scores(device, 2, 1, 3)
    inputs = [tensor.requires_grad_() for tensor in (x, mask, alibi)]
    weights = torch.randn(x.shape)
    got = torch.autograd.grad((SoftmaxOp()(x, mask, alibi, True, layer_scale=0.5).cpu() * weights).sum(), inputs)
    exact = softmax64(x[:, :, 1:], mask[:, None, None], alibi, 0.5, True)  # The first query sees nothing.
    torch.testing.assert_close(got, torch.autograd.grad((exact * weights[:, :, 1:]).sum(), inputs))


X = torch.zeros(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attn_scores": X[0]}, r"attn_scores must have the shape \[B, H, Q, K\]"),
        ({"attn_scores": X.double()}, "attn_scores has the dtype torch.float64"),
        ({"attn_scores": X.numpy()}, "attn_scores must be a tensor"),
        ({"attn_scores": X.to_sparse()}, "attn_scores must be a dense tensor"),
        ({"attn_mask": torch.ones(2, 5, dtype=torch.bool)}, "attn_mask .* MaskOp.attention"),
        ({"attn_mask": torch.ones(2, 5, dtype=torch.int64)}, "attn_mask .* MaskOp.attention"),
        ({"attn_mask": torch.zeros(4, 5)}, r"attn_mask .* \[2, 5\]"),
        ({"attn_mask": torch.zeros(5)}, "attn_mask must be 4-D"),
        ({"attn_mask": torch.zeros(2, 4, 5)}, "attn_mask must be 4-D"),
        ({"attn_mask": torch.zeros(2, 1, 1, 6)}, "attn_mask .* does not broadcast"),
        ({"attn_mask": torch.zeros(2, 5, device="meta")}, "attn_mask is on the device meta"),
        ({"alibi": torch.zeros(4, 1, 5)}, "alibi must have the shape"),
        ({"alibi": torch.zeros(3, 1, 4)}, "alibi must have the shape"),
        ({"alibi": torch.zeros(3, 1, 5, dtype=torch.int32)}, "alibi must have a floating dtype"),
        ({"alibi": torch.zeros(3, 1, 5), "head_offset": 1}, "head_offset=1"),
        ({"alibi": torch.zeros(3, 1, 5), "head_offset": -1}, "head_offset must be at least 0"),
        ({"local_attention": True, "window_size": 0}, "window_size must be at least 1"),
        ({"local_attention": True, "window_size": 2.5}, "window_size must be an integer"),
        ({"layer_scale": torch.nan}, "layer_scale must lie in"),
        ({"layer_scale": None}, "layer_scale must be a number"),
        ({"out": X[:1]}, "out must have the input's shape"),
        ({"out": X.half()}, "out must have the input's dtype"),
        ({"out": X[:1].expand_as(X)}, "out is expanded"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SoftmaxOp()(**{"attn_scores": X, **arguments})


@pytest.mark.slow
@pytest.mark.large
def test_indices_do_not_overflow_past_two_to_the_31_elements(device):
    op = SoftmaxOp()
    if op.fallback:
        pytest.skip("the torch path would hold 30 GB of fp32 temporaries")
    x = torch.zeros(2, 1, 2**20 + 2, 1024, dtype=torch.bfloat16, device=device)
    x[-1, 0, -3:] = last = scores(device, 3, 1024, dtype=torch.bfloat16)
    assert_rounded_once(op(x, out=x)[-1, 0, -3:], softmax64(last))
