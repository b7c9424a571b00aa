"""Helpers for the tests of the public ops: the float64 comparison, and memory layouts that hold the same values."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import strategies as st

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=["fp32", "fp16", "bf16"])
floats = st.sampled_from(FLOATS)
widths = st.sampled_from([1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 47, 64, 65, 100])


def assert_rounded_once(got, exact, rtol=1e-5, atol=1e-30):
    """Assert that `got` is `exact` up to fp32 errors within the tolerances, and one rounding to its own dtype."""
    assert got.shape == exact.shape
    info = torch.finfo(got.dtype)
    half_ulp = info.eps / 2
    torch.testing.assert_close(
        got.cpu().double(), exact.cpu(), rtol=rtol + half_ulp, atol=atol + info.tiny * half_ulp, equal_nan=True
    )


def _transposed(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def _inside(x, sizes, index):
    view = x.new_ones(sizes)[index]
    return view.copy_(x)


LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": _transposed,
    "sliced": lambda x: _inside(x, [size + 3 for size in x.shape], tuple(slice(1, -2) for _ in x.shape)),
    "stepped": lambda x: _inside(x, [2 * size for size in x.shape], tuple(slice(0, None, 2) for _ in x.shape)),
    "misaligned": lambda x: _inside(x.flatten(), [x.numel() + 1], slice(1, None)).view(x.shape),
}
layouts = st.sampled_from(list(LAYOUTS)).map(LAYOUTS.get)
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@st.composite
def broadcast_shapes(draw, shape):
    return [size if draw(st.booleans()) else 1 for size in shape]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def softmax64(scores, mask=None, alibi=None, scale=1.0, causal=False, window=None):
    """Return the reference softmax in float64, masking key by key. A bool mask hides the keys where it is true."""
    queries, keys = scores.shape[-2:]
    logits = scores.cpu().double() * scale
    position, key = torch.arange(queries)[:, None] + keys - queries, torch.arange(keys)
    visible = torch.ones(logits.shape, dtype=torch.bool)
    if causal:
        visible &= key <= position
    if window is not None:
        visible &= key > position - window
    if alibi is not None:
        logits = logits + alibi.cpu().double()
    if mask is not None and mask.dtype == torch.bool:
        visible &= ~mask.cpu()
    elif mask is not None:
        visible &= mask.cpu() > torch.finfo(mask.dtype).min
        logits = logits + mask.cpu().double()
    weights = torch.where(visible, logits, -torch.inf).softmax(-1)
    return torch.where(visible.any(-1, keepdim=True), weights, 0)


def norm64(x, gain=None, shift=None, epsilon=1e-5, centred=True):
    x = x.cpu().double()
    x = x - x.mean(-1, keepdim=True) if centred else x
    x = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
    x = x if gain is None else x * gain.cpu().double()
    return x if shift is None else x + shift.cpu().double()
