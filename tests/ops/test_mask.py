import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inference import InferenceConfig
from inference.ops import MaskOp

from .exact import broadcast_shapes, each_float, floats, layouts, threads, widths


@settings(max_examples=50)
@given(data=st.data(), dtype=floats, width=widths, value=st.sampled_from([0, -1.7, -torch.inf, 1e4]))
def test_fill_matches_masked_fill_with_any_shapes_and_layouts(device, data, dtype, width, value):
    draw = data.draw
    shape = (*draw(st.lists(st.integers(1, 3), max_size=5)), width)
    x = draw(layouts)(torch.randn(draw(st.just(shape) | broadcast_shapes(shape))).to(device, dtype))
    writable, x = x.shape == shape, x.expand(shape)
    mask_shape = draw(st.just(shape) | broadcast_shapes(shape[draw(st.integers(0, len(shape))) :]))
    mask = draw(layouts)((torch.rand(mask_shape) < 0.5).to(device))
    exact, before = x.masked_fill(mask, value), x.clone()
    out = draw(st.sampled_from([None, x if writable else None, draw(layouts)(torch.zeros_like(before))]))
    got = MaskOp()(x, mask, value, out=out)
    assert got is out or (out is None and got.is_contiguous())
    assert out is x or torch.equal(x, before)
    assert torch.equal(got, exact)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)])
def test_fill_takes_scalars_and_empty_tensors(device, shape):
    x = torch.zeros(shape, device=device)
    assert torch.equal(MaskOp()(x, x == 0, 2), x + 2)


def test_fill_keeps_every_bit_pattern(device):
    bits = torch.arange(-(2**15), 2**15, device=device).short()
    got = MaskOp()(bits.view(torch.float16), torch.zeros_like(bits, dtype=torch.bool), 0)
    assert torch.equal(got.view(torch.int16), bits)


def test_a_value_beyond_the_dtype_rounds_to_infinity(device):
    x = torch.zeros(2, dtype=torch.float16, device=device)
    assert MaskOp()(x, torch.tensor([True, False], device=device), -1e9).tolist() == [-torch.inf, 0]


@pytest.mark.parametrize("mask_shape", [(7, 5003), (5003,), (7, 1)])
def test_fill_is_right_when_threads_split_a_row(device, mask_shape):
    x, mask = torch.randn(7, 5003, device=device), torch.rand(mask_shape, device=device) < 0.5
    with threads(3):
        assert torch.equal(MaskOp()(x, mask, 3), x.masked_fill(mask, 3))


@settings(max_examples=50)
@given(data=st.data(), dtype=floats, keys=widths, causal=st.booleans(), window=st.none() | st.integers(1, 40))
def test_attention_masks_follow_padding_causality_and_the_window(device, data, dtype, keys, causal, window):
    queries, keep = data.draw(st.integers(0, 20)), torch.rand(3, keys) < 0.7
    mask_dtype = data.draw(st.sampled_from([torch.bool, torch.int64, torch.uint8, torch.float32]))
    config = InferenceConfig(dtype=dtype, tm=causal, local_attention=window is not None, window_size=window or 1)
    got = MaskOp(config).attention(data.draw(layouts)(keep.to(device, mask_dtype)), queries)
    exact = torch.full((3, 1, queries, keys), torch.finfo(dtype).min, dtype=dtype)
    for i, position in enumerate(range(keys - queries, keys)):
        visible = slice(max(position - window + 1, 0) if window else 0, max(position + 1, 0) if causal else keys)
        exact[:, 0, i, visible] *= ~keep[:, visible]
    assert got.dtype == dtype
    assert torch.equal(got.cpu(), exact)


def test_an_attention_mask_is_right_on_several_threads(device):
    keep = torch.rand(2, 131, device=device) < 0.7
    with threads(3):
        got = MaskOp().attention(keep, 131)
    assert torch.equal(got == 0, keep[:, None, None].expand(2, 1, 131, 131).tril())


def test_an_int8_config_makes_a_floating_mask(device):
    got = MaskOp(InferenceConfig(dtype="int8")).attention(torch.ones(1, 2, device=device), 1)
    assert got.dtype == (torch.float16 if got.is_cuda else torch.float32)


def sliced(x, lengths, freq_starts, freq_widths, time_starts, time_widths, value):
    x = x.cpu().clone()
    for b, sample in enumerate(x):
        for start, width in zip(freq_starts[b].tolist(), freq_widths[b].tolist(), strict=True):
            sample[max(start, 0) : max(min(start + width, x.shape[1]), 0)] = value
        length = x.shape[2] if lengths is None else int(lengths[b])
        for start, width in zip(time_starts[b].tolist(), time_widths[b].tolist(), strict=True):
            sample[:, max(start, 0) : max(min(start + width, length, x.shape[2]), 0)] = value
    return x


@each_float
@pytest.mark.parametrize("shape", [(513, 8, 16), (1, 4, 70000)], ids=["many", "long"])
def test_spans_equal_slicing(device, dtype, shape):
    batch, bins, frames = shape
    x = torch.randn(shape).to(device, dtype)
    highs = (bins, 2, frames // 2, frames // 2)
    indices = [torch.randint(frames // 2, frames, (batch,)), *(torch.randint(high, (batch, 2)) for high in highs)]
    exact = sliced(x, *indices, 0.3)
    with threads(3):
        assert MaskOp().spans(x, *(index.to(device) for index in indices), 0.3) is x
    assert torch.equal(x.cpu(), exact)


@settings(max_examples=40)
@given(data=st.data(), dtype=floats, batch=st.integers(0, 3), bins=st.integers(0, 20), frames=st.integers(0, 80))
def test_spans_of_any_size_touch_nothing_else(device, data, dtype, batch, bins, frames):
    def indices(size, *shape):
        values = torch.randint(-4, size + 5, (batch, *shape))
        extremes = torch.tensor([-(2**63), 2**63 - 1])[torch.randint(2, values.shape)]
        values = torch.where(torch.rand(values.shape) < 0.15, extremes, values) if wide else values.int()
        return data.draw(layouts)(values.to(device))

    wide, counts = data.draw(st.booleans()), [data.draw(st.integers(0, 3)) for _ in range(2)]
    memory = data.draw(layouts)(torch.randn(batch, bins + 2, frames + 2).to(device, dtype))
    arguments = [indices(frames) if data.draw(st.booleans()) else None]
    arguments += [indices(bins, counts[0]), indices(bins // 4, counts[0])]
    arguments += [indices(frames, counts[1]), indices(frames, counts[1])]
    exact = memory.cpu().clone()
    exact[:, 1:-1, 1:-1] = sliced(memory[:, 1:-1, 1:-1], *arguments, -2.5)
    MaskOp().spans(memory[:, 1:-1, 1:-1], *arguments, -2.5)
    assert torch.equal(memory.cpu(), exact)


def test_masked_elements_get_no_gradient(device):
    x, one = torch.ones(1, 2, 3, device=device, requires_grad=True), torch.ones(1, 1, dtype=torch.int64, device=device)
    filled = MaskOp()(x, torch.tensor([True, False, False], device=device), 5)
    MaskOp().spans(filled, None, one, one, one, one, 5).sum().backward()
    assert x.grad.tolist() == [[[0, 0, 1], [0, 0, 0]]]


X, N = torch.zeros(2, 3, 4), torch.zeros(2, 1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("forward", (X, X, 0), "mask must have the dtype torch.bool"),
        ("forward", (X[0], X > 0, 0), "mask .* does not broadcast"),
        ("forward", (X.long(), X > 0, 0), "x has the dtype torch.int64"),
        ("forward", (X, (X > 0).to("meta"), 0), "mask is on the device meta"),
        ("forward", (X, X > 0, None), "value must be a number"),
        ("attention", (X, 1), r"attention_mask must have the shape \[B, K\]"),
        ("attention", (torch.tensor([[0, -1e4]]), 1), "attention_mask must hold 1 to keep"),
        ("attention", (N, -1), "q_len must be at least 0"),
        ("attention", ([[1]], 1), "attention_mask must be a tensor"),
        ("spans", (X[0], None, N, N, N, N, 0), r"x must have the shape \[B, F, T\]"),
        ("spans", (X[:1].expand_as(X), None, N, N, N, N, 0), "x is expanded"),
        ("spans", (X, N, N, N, N, N, 0), "lengths must have the shape"),
        ("spans", (X, None, N.float(), N, N, N, 0), "freq_starts must have an integer dtype"),
        ("spans", (X, None, N, N, N, N[:, :0], 0), "time_starts and time_widths must have one shape"),
        ("spans", (X, None, N[:1], N[:1], N, N, 0), "freq_starts and freq_widths .* B=2"),
        ("spans", (X, None, N, N, N.to("meta"), N, 0), "time_starts is on the device meta"),
    ],
)
def test_bad_arguments_are_named(method, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(MaskOp(), method)(*arguments)


@pytest.mark.slow
@pytest.mark.large
def test_indices_do_not_overflow_past_two_to_the_31_elements(device):
    op = MaskOp()
    if op.fallback:
        pytest.skip("the torch path would hold another 6 GB")
    x = torch.zeros(2049, 1024, 1024, dtype=torch.bfloat16, device=device)
    one = torch.ones(2049, 1, dtype=torch.int64, device=device)
    op(op.spans(x, None, one, one, one, one, 1), torch.arange(1024, device=device) == 2, 2, out=x)
    assert x[-1, :3, :4].tolist() == [[0, 1, 2, 0], [1, 1, 2, 1], [0, 1, 2, 0]]


def test_an_additive_mask_of_integers_is_refused():
    with pytest.raises(ValueError, match="additive mask already"):
        MaskOp().attention(torch.tensor([[0, -10000, 0]]), q_len=1)
