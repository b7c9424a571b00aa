from enum import Enum

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from inference.nn import MatchedScaleMaskSoftmax, fuse_add_softmax_dropout

from ..ops.exact import assert_rounded_once, broadcast_shapes, each_float, floats, layouts, softmax64, threads, widths

AttnMaskType = Enum("AttnMaskType", ["padding", "causal"])


def megatron_mask(scores, mask):
    return scores.masked_fill_(mask, -10000.0)


def module(kind="padding", fused=True, mask_func=None, scale=None):
    return MatchedScaleMaskSoftmax(False, False, kind, fused, mask_func, True, scale)


PATHS = [(True, megatron_mask), (False, megatron_mask), (False, None)]
each_path = pytest.mark.parametrize(("fused", "mask_func"), PATHS)


@each_path
@given(data=st.data(), dtype=floats, keys=widths, kind=st.sampled_from([*AttnMaskType, "padding", "causal"]))
def test_every_path_computes_one_function(device, fused, mask_func, data, dtype, keys, kind):
    x = torch.randn(2, 2, 5, keys).to(device, dtype)
    mask, before, scale = None, x.clone(), data.draw(st.sampled_from([None, 2]))
    if data.draw(st.booleans()):
        mask = data.draw(layouts)(torch.rand(data.draw(broadcast_shapes(x.shape)), device=device) < 0.4)
    got = module(kind, fused, mask_func, scale)(x, mask)
    assert got.dtype == dtype
    assert torch.equal(x, before)
    assert_rounded_once(got, softmax64(x, mask, None, scale or 1, "causal" in str(kind)))


@each_path
def test_a_hidden_key_loses_to_very_low_scores(device, fused, mask_func):
    mask = torch.tensor([[False, True, False], [True, True, True]], device=device)
    got = module(fused=fused, mask_func=mask_func)(torch.full((1, 1, 2, 3), -20000.0, device=device), mask)
    assert got[0, 0].tolist() == [[0.5, 0, 0.5], [0, 0, 0]]


def test_without_fusion_mask_func_decides_what_a_hidden_key_gets():
    mask = torch.tensor([[False, True], [True, True]])
    got = module(fused=False, mask_func=lambda scores, _: scores)(torch.zeros(1, 1, 2, 2), mask)
    assert got[0, 0].tolist() == [[0.5, 0.5], [0, 0]]


@given(data=st.data(), dtype=floats, shape=st.lists(st.sampled_from([1, 2, 3, 17]), min_size=1, max_size=5))
def test_add_softmax_matches_float64_at_any_rank_and_dim(device, data, dtype, shape):
    shape = [min(size, 3) for size in shape[:-2]] + shape[-2:]
    dim, x = data.draw(st.integers(-len(shape), len(shape) - 1)), torch.randn(shape).to(device, dtype)
    mask_shape = data.draw(st.none() | broadcast_shapes(shape[data.draw(st.integers(0, len(shape))) :]))
    mask = None if mask_shape is None else torch.randn(mask_shape).to(device, dtype)
    got = fuse_add_softmax_dropout(False, torch.nn.Dropout(0.5), mask, data.draw(layouts)(x), 5, dim=dim)
    assert got.is_contiguous()
    assert_rounded_once(got, (x.double() / 5**0.5 + (0 if mask is None else mask.double())).softmax(dim))


def dropped(x, seed=None, p=0.5):
    if seed is not None:
        torch.manual_seed(seed)
    return fuse_add_softmax_dropout(True, torch.nn.Dropout(0.9), None, x, 1, p)


@each_float
def test_dropout_follows_the_seed_and_doubles_what_it_keeps(device, dtype):
    x = torch.randn(2, 2, 50, 101).to(device, dtype)
    first, second = dropped(x, seed=1), dropped(x)
    with threads(3):
        assert torch.equal(dropped(x, seed=1), first)
    assert ((first == 0) != (second == 0)).float().mean().item() == pytest.approx(0.5, abs=0.015)
    assert (first == 0).float().mean().item() == pytest.approx(0.5, abs=0.015)
    assert_rounded_once(first, 2 * softmax64(x) * (first != 0).cpu())


def test_dropout_is_independent_between_rows_and_columns(device):
    signs = (dropped(torch.zeros(256, 256, device=device)) > 0).double().cpu() * 2 - 1
    for vectors in (signs, signs.T):  # Products of independent lines are normal, with a deviation of 16.
        products = (vectors @ vectors.T)[~torch.eye(256, dtype=torch.bool)] / 16
        assert products.std() == pytest.approx(1, abs=0.02)
        assert products.abs().max() < 5.5
        assert (vectors.sum(1) / 16).std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("rate", [0, 0.1, 1])
def test_the_rate_comes_from_the_module_unless_given(device, rate):
    got = fuse_add_softmax_dropout(True, torch.nn.Dropout(rate), None, torch.zeros(200, 100, device=device), 64)
    assert (got == 0).float().mean().item() == pytest.approx(rate, abs=0.01 if 0 < rate < 1 else 0)


def test_nothing_is_drawn_when_not_training(device):
    state = torch.get_rng_state()
    assert fuse_add_softmax_dropout(False, None, None, torch.zeros(20, 20, device=device), 64, 0.5).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_checkpointing_recomputes_the_same_dropout(device):
    """Checkpointing's first pass needs no gradient, so it runs the kernel. Its second pass runs the torch path."""
    x, weights = torch.randn(2, 3, 5, 37, device=device)
    torch.manual_seed(1)
    got = checkpoint(dropped, x.requires_grad_(), use_reentrant=True)
    (got * weights).sum().backward()
    exact = 2 * x.softmax(-1) * (got != 0)
    torch.testing.assert_close(x.grad, torch.autograd.grad((exact * weights).sum(), x)[0])


def test_a_device_with_no_kernels_takes_the_torch_path():
    x = torch.empty(1, 2, 3, 4, device="meta")
    assert module("causal")(x, x > 0).shape == dropped(x).shape == x.shape


X = torch.zeros(1, 2, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: module("diagonal"), "attn_mask_type must be"),
        (lambda: module(mask_func=3), "mask_func must be callable"),
        (lambda: MatchedScaleMaskSoftmax(True, True, "causal", True, None, True, None), "cannot both be set"),
        (lambda: module()(X, X), "mask must have the dtype torch.bool, True where a key is hidden"),
        (lambda: module()(X, X.mT > 0), "mask .* does not broadcast"),
        (lambda: module()(X[0], None), "input must have the shape"),
        (lambda: dropped(X, p=1.5), r"dropout rate .* \[0, 1\]"),
        (lambda: dropped(X, p=torch.nan), r"dropout rate .* \[0, 1\]"),
        (lambda: fuse_add_softmax_dropout(False, None, None, X, 1, -0.1), r"dropout rate .* \[0, 1\]"),
        (lambda: fuse_add_softmax_dropout(True, None, None, X, 1), "dropout rate .* must be a number"),
        (lambda: fuse_add_softmax_dropout(True, None, X > 0, X, 1, 0.5), "attn_mask must be floating"),
        (lambda: fuse_add_softmax_dropout(True, None, None, X, 0, 0.5), "attn_head_size must lie in"),
        (lambda: fuse_add_softmax_dropout(True, None, None, X, 1, 0.5, dim=4), "dim=4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
