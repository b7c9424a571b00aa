import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inference.batching.step import Step
from inference.ops import LayerNormOp, RMSNormOp
from inference.ops.plan.norm import Norm, NormOp
from inference.runtime.abi import TOKEN
from inference.runtime.plan import Plan

from .exact import FLOATS, assert_rounded_once, each_float, each_layout, floats, layouts, norm64, threads, widths
from .steps import target

ATOL = 3e-6  # A few fp32 roundings of terms of about 5, which may cancel.


def random(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


@each_float
@pytest.mark.parametrize("width", [1, 7, 100, 256, 1600, 20000])
def test_any_width_matches_float64(device, dtype, width):
    x, (gain, shift) = random(device, 3, width, dtype=dtype) * 3 + 2, random(device, 2, width, dtype=dtype)
    assert_rounded_once(LayerNormOp()(x, gain, shift, 1e-5), norm64(x, gain, shift), atol=ATOL)
    assert_rounded_once(RMSNormOp()(x, gain, 1e-5), norm64(x, gain, centred=False))


@pytest.mark.large
def test_more_rows_than_a_grid_dimension_holds_match_float64(device):
    x = random(device, 65537, 32)
    assert_rounded_once(LayerNormOp()(x, None, None, 1e-5), norm64(x), atol=ATOL)


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 0), (torch.float16, 0.1), (torch.float32, 123.456)])
def test_a_constant_row_gives_the_bias(device, dtype, value):
    x, (gain, shift) = torch.full((2, 100), value, dtype=dtype, device=device), random(device, 2, 100, dtype=dtype)
    assert torch.equal(LayerNormOp()(x, gain, shift, 1e-12), shift.expand(2, 100))


def test_fp16_squares_do_not_overflow(device):
    assert (RMSNormOp()(torch.full((2, 100), 10000, dtype=torch.float16, device=device), None, 1e-6) == 1).all()


@pytest.mark.parametrize("width", [7, 100, 1000, 20000])
def test_a_large_mean_costs_no_accuracy(device, width):
    x = (100 + torch.arange(width) / 1000).to(device)
    assert_rounded_once(LayerNormOp()(x, None, None, 1e-12), norm64(x, epsilon=1e-12), atol=ATOL)


@pytest.mark.parametrize("width", [100, 4096])
def test_means_below_and_above_one_standard_deviation_match_float64(device, width):
    x = random(device, 41, width) + torch.linspace(-4, 4, 41, device=device)[:, None]
    assert_rounded_once(LayerNormOp()(x, None, None, 1e-5), norm64(x), atol=ATOL)


@pytest.mark.large
@pytest.mark.parametrize(
    ("dtype", "width", "offset"),
    [*((dtype, 544, 0) for dtype in FLOATS), (torch.float32, 528, 0), (torch.float32, 544, 1)],
)
def test_an_output_larger_than_the_cpu_cache_matches_float64(device, dtype, width, offset):
    rows = random(device, 7, width, dtype=dtype)
    x = rows.repeat(2**25 // rows.nbytes + 1, 1, 1)
    out = x.new_zeros(offset + x.numel())[offset:].view_as(x)
    LayerNormOp()(x, None, None, 1e-5, out=out)
    assert_rounded_once(out[0], norm64(rows), atol=ATOL)
    assert torch.equal(out, out[0].expand_as(out))


@each_float
@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf])
def test_a_nan_spoils_only_its_row(device, dtype, bad_value):
    x = random(device, 3, 70, dtype=dtype)
    x[1, 69] = bad_value
    assert LayerNormOp()(x, None, None, 1e-5).isnan().sum(-1).tolist() == [0, 70, 0]


def test_a_nan_with_every_payload_bit_stays_nan_in_bf16(device):
    shift = torch.full((70,), 0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)
    assert LayerNormOp()(random(device, 70, dtype=torch.bfloat16), None, shift, 1e-5).isnan().all()


@each_float
def test_ties_round_to_even(device, dtype):
    shift = (1 + torch.arange(70) * torch.finfo(dtype).eps / 2).to(device)
    assert torch.equal(LayerNormOp()(torch.zeros(70, dtype=dtype, device=device), None, shift, 1e-5), shift.to(dtype))


@settings(max_examples=50)
@given(data=st.data(), dtype=floats, width=widths, centred=st.booleans(), zero_centered=st.booleans())
def test_any_mix_of_options_and_layouts_matches_float64(device, data, dtype, width, centred, zero_centered):
    draw = data.draw

    def vector():
        kind = draw(st.sampled_from([None, dtype, dtype, *FLOATS, torch.float64]))
        return kind and draw(layouts)(random(device, width, dtype=kind))

    shape = (*draw(st.lists(st.integers(1, 3), max_size=4)), width)
    x, res = (draw(layouts)(random(device, *shape, dtype=dtype)) for _ in range(2))
    bias, gain, shift = vector(), vector(), vector() if centred else None
    op, vectors = (LayerNormOp(), (gain, shift)) if centred else (RMSNormOp(), (gain,))
    form = draw(st.sampled_from(["", "_residual", "_residual_store_pre_ln_res"]))
    total = x.clone() if not form else (x.float() if bias is None else x.float() + bias.float()) + res.float()
    exact = norm64(total, None if gain is None else gain.double() + zero_centered, shift, 0.01, centred)
    arguments = (x, *((bias, res) if form else ()), *vectors, 0.01)
    call = getattr(draw(st.sampled_from([op, type(op)])), op.name + form) if form else op
    inputs, before = (x, res), (x.clone(), res.clone())
    if "store" in form:
        out, (got, got_total) = None, call(*arguments, zero_centered=zero_centered)
        assert torch.equal(got_total, total.to(dtype))
    else:
        out = draw(st.sampled_from([None, x, res, draw(layouts)(torch.zeros_like(x))]))
        got = call(*arguments, zero_centered=zero_centered, out=out)
    assert got is out or (out is None and got.is_contiguous() and got.dtype == dtype)
    assert all(now is out or torch.equal(now, then) for now, then in zip(inputs, before, strict=True))
    assert_rounded_once(got, exact, atol=ATOL)


@each_layout
def test_a_layout_changes_nothing(device, layout):
    x = random(device, 5, 37)
    assert_rounded_once(LayerNormOp()(layout(x), None, None, 1e-5), norm64(x), atol=ATOL)


def test_expanded_inputs_match_float64(device):
    x, res = random(device, 1, 20).expand(4, 20), random(device, 4, 1).expand(4, 20)
    gain = random(device, 1).expand(20)
    assert_rounded_once(
        LayerNormOp.layer_norm_residual(x, None, res, gain, None, 1e-5), norm64(x + res, gain), atol=ATOL
    )


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8), (0,)])
@pytest.mark.parametrize("transposed", [False, True])
def test_empty_inputs_keep_their_shape(device, shape, transposed):
    x = torch.empty(shape[::-1], device=device).transpose(0, -1) if transposed else torch.empty(shape, device=device)
    gain = torch.ones(shape[-1], device=device)
    results = (*LayerNormOp.layer_norm_residual_store_pre_ln_res(x, gain, x, gain, gain, 1e-5), RMSNormOp()(x, gain, 0))
    assert [result.shape for result in results] == [shape] * 3


def test_out_may_overlap_an_input(device):
    memory = random(device, 9, 20)
    exact = norm64(memory[:8], memory[1])
    assert_rounded_once(LayerNormOp()(memory[:8], memory[1], None, 1e-5, out=memory[1:]), exact, atol=ATOL)


@pytest.mark.parametrize("rows", [2, 101])
def test_the_thread_count_changes_nothing(device, rows):
    x = random(device, rows, 40000 // rows)
    with threads(3):
        assert_rounded_once(LayerNormOp()(x, None, None, 1e-5), norm64(x), atol=ATOL)


@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm"])
def test_a_replayed_norm_follows_the_step(device, kind):
    step, (gain, shift), x = Step(6, 0, device), random(device, 2, 40), torch.zeros(6, 40, device=device)
    shift = shift if kind == "layer_norm" else None
    op = NormOp(target(device), Norm(kind, gain, shift, 1e-5))
    plan = Plan(lambda: op(step, x))
    for count in (2, 0, 6):
        before = x.copy_(random(device, 6, 40)).clone()
        exact = norm64(before, gain, shift, centred=kind == "layer_norm")
        step.load(np.zeros(count, TOKEN))
        plan()
        assert_rounded_once(x[:count], exact[:count], atol=ATOL)
        assert torch.equal(x[count:], before[count:])


@pytest.mark.parametrize("centred", [True, False])
def test_gradients_reach_every_input(device, centred):
    inputs = [random(device, *shape).requires_grad_() for shape in ((3, 9), (9,), (3, 9), (9,))]
    (x, bias, res, gain), weights = inputs, torch.randn(3, 9)
    if centred:
        got = LayerNormOp.layer_norm_residual(*inputs, None, 1e-5, zero_centered=True)
    else:
        got = RMSNormOp.rms_norm_residual(*inputs, 1e-5, zero_centered=True)
    exact = norm64(x + bias + res, gain + 1, centred=centred)
    torch.testing.assert_close(*(torch.autograd.grad((y.cpu() * weights).sum(), inputs) for y in (got, exact)))


X = torch.zeros(2, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vals": X.long()}, "vals has the dtype torch.int64"),
        ({"vals": X[0, 0]}, "vals must have the shape"),
        ({"gamma": X[0, :4]}, r"gamma must have the shape \[W\] = \[5\]"),
        ({"beta": X}, "beta must have the shape"),
        ({"bias": X[0].long()}, "bias must have a floating dtype"),
        ({"gamma": X[0].to("meta")}, "gamma is on the device meta"),
        ({"res": X[:1]}, "res must have the input's shape"),
        ({"res": X.half()}, "res must have the input's dtype"),
        ({"epsilon": -1}, "epsilon must lie in"),
        ({"epsilon": "1e-5"}, "epsilon must be a number"),
        ({"out": X.T}, "out must have the input's shape"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    good = {"vals": X, "bias": None, "res": X, "gamma": None, "beta": None, "epsilon": 1e-5}
    with pytest.raises((TypeError, ValueError), match=message):
        LayerNormOp.layer_norm_residual(**good | arguments)


@pytest.mark.slow
@pytest.mark.large
def test_indices_do_not_overflow_past_two_to_the_31_elements(device):
    op = LayerNormOp()
    if op.fallback:
        pytest.skip("the torch path would hold 30 GB of fp32 temporaries")
    x = torch.zeros(2**21 + 3, 1024, dtype=torch.bfloat16, device=device)
    x[-3:] = last = random(device, 3, 1024, dtype=torch.bfloat16)
    assert_rounded_once(op(x, None, None, 1e-5, out=x)[-3:], norm64(last), atol=ATOL)
