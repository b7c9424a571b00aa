"""Probes for the depthwise convolutions of speech encoders."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...batching.step import Step
from ...runtime.abi import TOKEN
from ..plan.audio import DepthwiseConvOp, DepthwiseFilters, GluConvOp
from .probe import TOLERANCES, Probe, Side

_CHANNELS = 300


def convolutions() -> Iterator[Probe]:
    for case, inputs in ("one input channel", 1), ("a channel each", _CHANNELS):
        yield Probe("depthwise_conv_fp32", case, partial(_depthwise, inputs), TOLERANCES[torch.float32])
    yield Probe("glu_conv_fp32", "two sequences", _glu, TOLERANCES[torch.float32])


def _depthwise(inputs: int, side: Side) -> list[Tensor]:
    filters = DepthwiseFilters(side.normal(3, 3, _CHANNELS), side.normal(_CHANNELS), "gelu", stride=2, padding=1)
    out = side.normal(3, 2, _CHANNELS)
    DepthwiseConvOp(side.target)(side.normal(5, 4, inputs), filters, -1, out)
    return [out]


def _glu(side: Side) -> list[Tensor]:
    table, step, out = np.zeros(5, TOKEN), Step(6, 0, side.device), side.normal(6, _CHANNELS)
    table["slot"], table["first"], table["last"] = range(5), [0, 0, 0, 3, 3], [2, 2, 2, 5, 5]
    step.load(table)
    weights, bias = side.normal(3, _CHANNELS), side.normal(_CHANNELS)
    GluConvOp(side.target)(step, side.normal(6, 2 * _CHANNELS), weights, bias, "silu", out)
    return [out]
