"""The convolutions of speech encoders against float64 formulas."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from inference.ops.plan.audio import ConvProductOp, DepthwiseConvOp, DepthwiseFilters, GluConvOp

from .exact import threads
from .steps import FORMATS, error, step_of, target
from .test_linear import ACTIVATIONS, TOLERANCE, held, packed


def windows(x, start, count, taps, stride):
    """Return `[count, ..., taps]` in float64, with zeros outside `x`."""
    margin = abs(start) + count * stride + taps
    zeros = x.new_zeros(margin, *x.shape[1:])
    return torch.cat([zeros, x, zeros]).double()[margin + start :].unfold(0, taps, stride)[:count]


def product(device, dtype, frames, channels, outputs, taps, stride=1, start=0, groups=1, scaled=False, act="gelu"):
    """Return the op's result and the formula's."""
    x, bias = torch.randn(max(frames * stride + taps - stride + 2 * start, 1), channels), torch.randn(outputs)
    matrix = torch.randn(outputs, taps * channels // groups) / math.sqrt(taps * channels / groups)
    matrix = matrix.to(dtype).float() if dtype.is_floating_point else matrix
    scales, weight = torch.rand(taps) + 0.5 if scaled else torch.ones(taps), packed(matrix, bias, dtype, device)
    out = torch.full((frames + 2, outputs), 7.0, device=device)
    op = ConvProductOp(target(device), weight, taps, stride, groups, act, scales.to(device) if scaled else None)
    op(x.to(device), start, out[1:-1])
    assert (out[[0, -1]] == 7).all()
    inputs = (windows(x, start, frames, taps, stride) * scales).unflatten(1, (groups, -1))
    filters = held(matrix, weight).double().view(groups, outputs // groups, taps, -1)
    return out[1:-1], ACTIVATIONS[act](torch.einsum("fgct,gotc->fgo", inputs, filters).flatten(1) + bias)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_strided_and_grouped_products_match_the_formula(dtype, device):
    strided = product(device, dtype, 31, 64, 40, taps=3, stride=2)
    grouped = product(device, dtype, 20, 24, 144, taps=8, start=-4, groups=3, scaled=True)
    assert error(*strided) < TOLERANCE[dtype] and error(*grouped) < TOLERANCE[dtype]


def test_products_of_any_geometry_match_the_formula(device):
    draw = random.Random(0)
    for frames in 1, 2, 3, 13, 50, 210:
        groups, taps = draw.choice([1, 1, 2, 5]), draw.randint(1, 9)
        sizes = groups * draw.randint(1, 20), groups * draw.choice([1, 7, 32, 33])
        geometry = taps, draw.randint(1, 4), draw.randint(-taps, 2), groups, draw.random() < 0.5
        with threads(draw.randint(1, 3)):
            assert error(*product(device, torch.float32, frames, *sizes, *geometry, "silu")) < TOLERANCE[torch.float32]


def test_windows_of_several_slices_match_the_formula(device):
    result = product(device, torch.int8, 9, 96, 48, taps=128, start=-2, groups=2, scaled=True)
    assert error(*result) < TOLERANCE[torch.int8]


def test_depthwise_convolutions_match_the_formula(device):
    draw = random.Random(0)
    for activation, channels in zip(ACTIVATIONS, (1, 5, 16, 37, 128, 150, 300), strict=True):
        for inputs in 1, channels:
            time_taps, bin_taps, stride, padding = (draw.randint(*ends) for ends in ((1, 10), (1, 3), (1, 3), (0, 1)))
            x, start, frames = torch.randn(11, draw.randint(3, 6), inputs), draw.randint(-3, 3), draw.randint(1, 6)
            weights, bias = torch.randn(time_taps, bin_taps, channels), torch.randn(channels) * (inputs == 1)
            patches = windows(F.pad(x, (0, 0, padding, padding)), start, frames, time_taps, stride)
            sums = (patches.unfold(1, bin_taps, stride) * weights.permute(2, 0, 1)).sum((3, 4)) + bias
            filters = DepthwiseFilters(
                weights.to(device), bias.to(device) if inputs == 1 else None, activation, stride, padding
            )
            DepthwiseConvOp(target(device))(x.to(device), filters, start, out := torch.empty(sums.shape, device=device))
            torch.testing.assert_close(out.cpu().double(), ACTIVATIONS[activation](sums), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("taps", "width"), [(1, 8), (9, 37), (5, 300)])
def test_a_gated_convolution_stays_within_each_sequence(taps, width, device):
    x, weights, bias = torch.randn(26, 2 * width), torch.randn(taps, width), torch.randn(width)
    tokens, expected = [], []
    for length, real in (1, 1), (12, 7), (3, 0), (9, 9):
        first = len(tokens)
        tokens += [(0, 0, 0, 0, first + i, first, first + real) for i in range(length)]
        x[first + real : first + length] = torch.nan
        gated = F.glu(x[first : first + real].double())
        expected.append(F.silu((windows(gated, -(taps // 2), length, taps, 1) * weights.T).sum(2) + bias))
    out = torch.full((26, width), 7.0, device=device)
    GluConvOp(target(device))(step_of(tokens, device, 26), *(t.to(device) for t in (x, weights, bias)), "silu", out)
    assert error(out[:25], torch.cat(expected)) < TOLERANCE[torch.float32] and (out[25] == 7).all()


def test_shapes_that_do_not_fit_are_refused():
    cpu = torch.device("cpu")
    weight = packed(torch.randn(8, 12), None, torch.float32, cpu)
    with pytest.raises(ValueError, match="no convolution of 5 taps"):
        ConvProductOp(target(cpu), weight, 5)
    with pytest.raises(ValueError, match=r"x must be contiguous float32 \[9, 4\]"):
        ConvProductOp(target(cpu), weight, 3)(torch.zeros(9, 5), 0, torch.zeros(7, 8))
    with pytest.raises(ValueError, match="4 filters cannot turn"):
        DepthwiseConvOp(target(cpu))(
            torch.zeros(9, 1, 2), DepthwiseFilters(torch.zeros(3, 1, 4)), 0, torch.zeros(7, 1, 4)
        )
