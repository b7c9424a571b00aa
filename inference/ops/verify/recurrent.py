"""Probes for the ops that have a recurrent state."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...batching.step import Step
from ...cache.recurrent import RecurrentState, StateLinks
from ...runtime.abi import TOKEN
from ...spec import ScanShape
from ..plan.conv import Filters, ShortConvOp
from ..plan.scan import GatedNormOp, ScanOp, ScanWeights
from .probe import TOLERANCES, Probe, Side

_OFFSET = 7


def convolutions() -> Iterator[Probe]:
    for case, gated in ("gated", True), ("a bias and SiLU", False):
        yield Probe("short_conv_fp32", case, partial(_short_conv, gated), TOLERANCES[torch.float32])


def scans() -> Iterator[Probe]:
    for case, shape in ("the delta rule", ScanShape(True, 2, 1, 128, 9)), ("Mamba-2", ScanShape(False, 4, 2, 21, 5)):
        yield Probe("scan_fp32", case, partial(_scan, shape), TOLERANCES[torch.float32])
        yield Probe("gated_norm_fp32", case, partial(_gated_norm, shape), TOLERANCES[torch.float32])


def _two_sequences(side: Side, state_size: int) -> tuple[Step, Tensor]:
    """Return a step with room for six tokens, and the state that it writes."""
    before, after = (RecurrentState(side.normal(_OFFSET + state_size)) for _ in range(2))
    links, step = StateLinks(5), Step(6, 0, side.device, recurrent=True)
    links.add_sequence([2, 3, 0], before, {2: after})
    links.add_sequence([1, 4], None, {})
    step.load(np.zeros(5, TOKEN), links=links)
    return step, after.memory


def _short_conv(gated: bool, side: Side) -> list[Tensor]:
    (step, state), out = _two_sequences(side, 3 * 300), side.normal(6, 300)
    filters = Filters(side.normal(3, 300), None if gated else side.normal(300), gated, silu=not gated)
    ShortConvOp(side.target)(step, side.normal(6, 900), filters, _OFFSET, out)
    return [out, state]


def _scan(shape: ScanShape, side: Side) -> list[Tensor]:
    (step, state), out = _two_sequences(side, shape.inner_width * shape.key_size), side.normal(6, shape.inner_width)
    rates, biases, skips = side.normal(3, shape.heads)
    weights = ScanWeights(rates.abs(), biases, None if shape.delta_rule else skips)
    qkv, projected = side.normal(6, shape.channels), side.normal(6, shape.projected_width)
    ScanOp(side.target)(step, shape, qkv, projected, weights, _OFFSET, out)
    return [out, state]


def _gated_norm(shape: ScanShape, side: Side) -> list[Tensor]:
    x, gain = side.normal(6, shape.inner_width), side.normal(2, shape.inner_width // 2)
    GatedNormOp(side.target)(_two_sequences(side, 0)[0], shape, x, side.normal(6, shape.projected_width), gain, 1e-3)
    return [x]
