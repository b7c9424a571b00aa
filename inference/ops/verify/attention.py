"""Probes of the kernels that write and read the cache."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ...batching.step import Step
from ...cache.dense import CacheShape
from ...cache.kv_format import encode
from ...cache.paged import PagedLayout, PagedView
from ...cache.view import DenseView
from ...config import DTYPE_NAMES
from ...runtime.abi import TOKEN
from ...weights.formats import FP32
from ...weights.precision import Precision
from ..plan.attention import AttentionOp
from ..plan.heads import AttentionParams, DistanceBiases, Heads, PositionVectors
from ..plan.norm import Norm
from ..plan.padding import FillPaddingOp
from ..plan.rope_and_cache import MeanSquaresOp, RopeAndCacheOp, Rotary
from .probe import TOLERANCES, Probe, Side

_DTYPES = *TOLERANCES, torch.int8
_SLOTS = 540  # Enough for the keys to be split.
_SINGLES, _PROMPT = (
    [(0, _SLOTS - 1), (1, 3)],
    [*((1, slot) for slot in range(9)), *((2, slot) for slot in range(470, _SLOTS))],
)
# Each width of tile; and heads alone and in groups, with and without a soft cap, biases, sinks and gates.
_HEADS = (
    (Heads(2, 2, 64, 1), False),
    (Heads(3, 2, 128, 2, 1), False),
    (Heads(1, 1, 256, 1, gate_size=256), True),
    (Heads(3, 1, 22, 3, gate_size=1), True),
)


def _step(side: Side, heads: Heads, dtype: torch.dtype, places: list[tuple[int, int]], paged: bool) -> Step:
    """Return a step whose tokens have these cache rows and slots."""
    keys, values = encode(side.on_host(2, 3, heads.kv, _SLOTS, heads.size), dtype).to(side.device)
    dense = DenseView([(keys, values)])
    layout = PagedLayout([CacheShape(heads.kv, heads.size, dtype, side.device)], [0], dtype)
    cache = PagedView(layout, [layout.from_dense(dense, row, range(_SLOTS)) for row in range(3)]) if paged else dense
    step, table = Step(len(places) + 1, 1, side.device, [16]), [(0, 0, at, row, at, 1, at + 1) for row, at in places]
    step.load(np.array(table, TOKEN), cache, [side.on_host(len(places), 16).numpy()])
    return step


def attentions() -> Iterator[Probe]:
    kernels = {"attention": _SINGLES, "attention_tiles": _PROMPT}
    for dtype, (heads, altered), (kernel, places) in product(_DTYPES, _HEADS, kernels.items()):
        call, tolerance = (
            partial(_attention, dtype, heads, altered, places),
            TOLERANCES.get(dtype, TOLERANCES[torch.float16]),
        )
        yield Probe(f"{kernel}_{DTYPE_NAMES[dtype]}", f"heads of {heads.size}", call, tolerance)
    for dtype, (kernel, length) in product(_DTYPES, [("attention", 5), ("attention_tiles", 70)]):
        call, tolerance = partial(_disentangled, dtype, length), TOLERANCES.get(dtype, TOLERANCES[torch.float16])
        yield Probe(f"{kernel}_{DTYPE_NAMES[dtype]}", "disentangled", call, tolerance)
    yield Probe("fill_padding_fp32", "2 sequences", _fill_padding, TOLERANCES[torch.float32])


def _attention(
    dtype: torch.dtype, heads: Heads, altered: bool, places: list[tuple[int, int]], side: Side
) -> list[Tensor]:
    step, rules = _step(side, heads, dtype, places, paged=heads.kv > 1), AttentionParams(heads.size**-0.5)
    if altered:
        biases = DistanceBiases.of("probe", side.normal(heads.queries, 21))
        slopes, sinks = side.normal(heads.queries).abs() / 50, side.normal(heads.queries) + 3
        rules = AttentionParams(rules.scale, slopes, 40 * heads.group**2, biases, 2.0, sinks)
    qkv, out = side.normal(len(step.tokens), heads.qkv_width), side.normal(len(step.tokens), heads.queries * heads.size)
    AttentionOp(side.target)(step, 0, heads, qkv, Precision(FP32, torch.float32), rules, out)
    return [out]


def _disentangled(dtype: torch.dtype, length: int, side: Side) -> list[Tensor]:
    heads, step = Heads(2, 2, 24, 1), Step(length, 1, side.device)
    qkv, out = side.normal(length, heads.qkv_width), side.normal(length, 48)
    keys, values = encode(qkv[:, 48:].view(length, 2, 1, 2, 24).movedim(0, 3).contiguous(), dtype)
    cache = DenseView([(keys, values)])
    step.load(np.array([(0, 0, 0, 0, slot, 0, length) for slot in range(length)], TOKEN), cache, two_sided=True)
    positions = PositionVectors.of(side.normal(2, 6, 24), side.normal(2, 6, 24), [5, 4, 4, 3, 2, 1, 1, 1, 0])
    rules = AttentionParams(0.1, positions=positions)
    AttentionOp(side.target)(step, 0, heads, qkv, Precision(FP32, torch.float32), rules, out)
    return [out]


def _fill_padding(side: Side) -> list[Tensor]:
    step, out = Step(9, 1, side.device), side.normal(9, 150)
    step.load(np.array([(0, 0, 0, row, slot, row, 3) for row in range(2) for slot in range(4)], TOKEN))
    FillPaddingOp(side.target)(step, out, side.normal(9, 160)[:, 10:])
    return [out]


def ropes() -> Iterator[Probe]:
    for dtype, normed in product(_DTYPES, (False, True)):
        tolerance = TOLERANCES.get(dtype, TOLERANCES[torch.bfloat16])  # An int8 code may be the next one.
        case = "with a norm" if normed else "in pages"
        yield Probe(f"rope_and_cache_{DTYPE_NAMES[dtype]}", case, partial(_rope, dtype, normed), tolerance)
    yield Probe("mean_squares_fp32", "3 heads", _mean_squares, TOLERANCES[torch.float32])


def _rope(dtype: torch.dtype, normed: bool, side: Side) -> list[Tensor]:
    heads = Heads(3, 2, 80, 2, gate_size=int(normed), values_from_keys=normed)
    step, qkv = _step(side, heads, dtype, _SINGLES, paged=not normed), side.normal(3, heads.qkv_width)
    norm = Norm("layer_norm", side.normal(5, 80), side.normal(5, 80), 1e-5) if normed else None
    rotary = Rotary(0, True, norm, 2.0, 1e-5, (0.1, 100)) if normed else Rotary(0)
    RopeAndCacheOp(side.target)(step, 0, heads, qkv, rotary)
    return [qkv, *step.cache.read(0, slice(None), slice(_SLOTS))]


def _mean_squares(side: Side) -> list[Tensor]:
    heads, out = Heads(3, 2, 80, 2), side.normal(3, 2)
    MeanSquaresOp(side.target)(side.step(2), heads, (6, 4), side.normal(3, heads.qkv_width), out)
    return [out]
