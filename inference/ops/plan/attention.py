"""Attention over keys and values that `RopeAndCacheOp` has written: a sequence's own, or those of an encoder."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...batching.attention_schedule import SPLIT_TILES, sequence_starts
from ...batching.step import Step
from ...runtime import backend
from ...runtime.abi import Table
from ...runtime.plan import scratch, submit_python
from ...weights.precision import Precision
from . import sdpa
from .base import PlanOp, check_rows
from .heads import AttentionRules, Heads

_CUDA_HEAD_SIZE = 256  # A warp's 32 lanes hold 8 channels each.


class AttentionOp(PlanOp):
    name = "attention"

    def forward(
        self,
        step: Step,
        layer: int,
        heads: Heads,
        qkv: torch.Tensor,
        precision: Precision,
        rules: AttentionRules,
        out: torch.Tensor,
    ) -> None:
        """Each token attends to its range of keys. One that has none gets zeros."""
        check_rows(step.tokens.device, len(step.tokens), qkv=(qkv, self._width(heads)))
        check_rows(qkv.device, len(qkv), out=(out, heads.queries * heads.size))
        where, dtype = self._backend(qkv.device), step.cache.dtype
        if where == "torch" or (where == "cuda" and heads.size > _CUDA_HEAD_SIZE):
            attend = sdpa.attend if backend.kind(qkv.device) == "cuda" else _attend
            submit_python(partial(attend, step, layer, heads, qkv, rules, out))
            return
        fields = heads.kernel_fields(step, layer, qkv) | rules.kernel_fields()
        fields |= {"group": heads.group, "group_offset": heads.group_offset, "out": out}
        fields["qkv_heads"] = qkv.shape[1] // heads.size
        if where == "cpu":
            self._launch("attention", dtype, qkv.device, **fields, exact=precision.exact_attention)
            return

        def launch(kernel: str, most: int, split: int, floats: int) -> None:
            """Of `most` pieces, the first `split` may leave so many `floats` for each head."""
            partials = scratch(split * heads.queries * floats, torch.float32, qkv.device)
            room = {"partials": partials, "arrivals": scratch(split * heads.queries, torch.int32, qkv.device)}
            self._launch(kernel, dtype, qkv.device, **fields, pieces=step.pieces, most_pieces=most, **room)

        assert step.cut is not None
        launch("attention", step.cut.most_singles, step.cut.split_singles, heads.size + 2)
        if step.cut.most_tiles and not step.only_decodes:
            width = max(1 << (heads.size - 1).bit_length(), 64)
            launch("attention_tiles", step.cut.most_tiles, SPLIT_TILES, 64 * (width + 8))  # As `join` lays them out.

    @staticmethod
    def _width(heads: Heads) -> int:
        return heads.qkv_width


class CrossAttentionOp(AttentionOp):
    """Its input holds queries alone, and its step's tokens name rows and slots of the encoder's keys and values. Any
    number of sequences may name one row."""

    @staticmethod
    def _width(heads: Heads) -> int:
        return heads.queries * heads.size


class _Run(NamedTuple):
    """Sequences in neighbouring cache rows whose tokens see the same slots, and so share one SDPA call."""

    tokens: slice
    rows: slice
    keys: slice
    mask: torch.Tensor | None


def _runs(step: Step, rules: AttentionRules, device: torch.device) -> Iterator[_Run]:
    def likeness(numbered: tuple[int, Table]) -> tuple[int | bytes, ...]:
        number, tokens = numbered
        return tokens["row"][0] - number, *(tokens[name].tobytes() for name in ("slot", "first", "last"))

    table = step.table
    sequences = np.split(table, sequence_starts(table)[1:]) if len(table) else []
    start = 0
    for _, group in groupby(enumerate(sequences), likeness):
        own, *others = (tokens for _, tokens in group)
        first, last = rules.visible_keys(own, step.two_sided)
        low = int(first.min())
        high = max(int(last.max()), low)
        mask = None
        if not rules.is_plain or first.max() > low or last.min() < high:
            bounds = torch.from_numpy(np.stack([first, last, own["slot"]])).to(device)
            mask = rules.mask(torch.arange(low, high, device=device), *bounds[:, None, None, :, None])
        row, rows = int(own["row"][0]), 1 + len(others)
        stop = start + rows * len(own)
        yield _Run(slice(start, stop), slice(row, row + rows), slice(low, high), mask)
        start = stop


def _attend(step: Step, layer: int, heads: Heads, qkv: torch.Tensor, rules: AttentionRules, out: torch.Tensor) -> None:
    """Uses no slot of the cache that is unwritten."""
    key = "runs", heads, rules.mask_key
    if key not in step.derived:
        step.derived[key] = list(_runs(step, rules, qkv.device))
    whole_groups = heads.group_offset == 0 and heads.queries == heads.kv * heads.group
    for run in step.derived[key]:
        if run.keys.start == run.keys.stop:
            out[run.tokens] = 0
            continue
        keys, values = (part.float() for part in step.cache.read(layer, run.rows, run.keys))
        if rules.soft_cap or not whole_groups:
            keys, values = heads.per_query(keys), heads.per_query(values)
        shape = (len(keys), -1, heads.queries, heads.size)
        queries = qkv[run.tokens, : heads.queries * heads.size].view(shape).transpose(1, 2)
        if rules.soft_cap:
            result = rules.attend_capped(queries, keys, values, run.mask)
        else:
            result = F.scaled_dot_product_attention(queries, keys, values, run.mask, scale=rules.scale, enable_gqa=True)
        out[run.tokens].view(shape).copy_(result.transpose(1, 2))
