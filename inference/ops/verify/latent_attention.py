"""Probes of the kernels that move latent attention's activations."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..plan.latent_attention import LatentHeadsOp, RegroupHeadsOp
from ..plan.norm import Norm
from .probe import TOLERANCES, Probe, Side

_TOKENS, _HEADS, _ROTARY, _LATENT = 2, 5, 70, 100


def probes() -> Iterator[Probe]:
    yield Probe("regroup_heads_fp32", "there and back", _regroup, 0)
    for case in "halves", "interleaved":
        yield Probe("latent_heads_fp32", case, partial(_latent_heads, case == "interleaved"), TOLERANCES[torch.float32])


def _regroup(side: Side) -> list[Tensor]:
    op, step, rows = RegroupHeadsOp(side.target), side.step(_TOKENS), _TOKENS + 1
    by_head, merged = side.normal(rows * _HEADS, _LATENT), side.normal(rows, _HEADS * _LATENT)
    offsets = torch.zeros(_HEADS + 1, dtype=torch.int32, device=side.device)
    op.split(step, side.normal(rows, _HEADS * (_ROTARY + _LATENT)), _ROTARY, by_head, offsets)
    op.merge(step, by_head, merged)
    return [by_head, offsets, merged]


def _latent_heads(interleaved: bool, side: Side) -> list[Tensor]:
    rows, size = _TOKENS + 1, _ROTARY + _LATENT
    inputs = side.normal(rows, _HEADS * (_ROTARY + 9)), side.normal(rows * _HEADS, _LATENT), side.normal(rows, size)
    norm, qkv = Norm("rms_norm", side.normal(_LATENT), None, 1e-5), side.normal(rows, (_HEADS + 1) * size)
    LatentHeadsOp(side.target)(side.step(_TOKENS), *inputs, norm, interleaved, qkv)
    return [qkv]
