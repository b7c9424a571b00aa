"""Attention over the cache, in two ops: `RopeOp` writes this step's keys and values, `AttentionOp` reads them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...runtime import backend
from ...runtime.batch import sequence_starts
from ...runtime.plan import GRAPH_ROWS, scratch, submit_python
from ...runtime.step import FIRST, LAST, ROW, SLOT, Step, Table
from ..base import BaseOp
from . import sdpa
from .base import check_rows

_CUDA_HEAD_SIZE = 256  # A warp's 32 lanes hold 8 channels each.
_FEW_TOKENS = 8  # The CUDA kernel reads the keys once for each token; with more to a sequence, SDPA's tiles win.


@dataclass(frozen=True)
class Heads:
    """One rank's heads. Query head `h` reads KV head `(h + group_offset) // group`."""

    queries: int
    kv: int
    size: int
    group: int
    group_offset: int = 0

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.kv) * self.size

    def split(self, qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """`[n, qkv_width]` as queries, keys and values, each `[n, heads, size]`."""
        return qkv.unflatten(1, (-1, self.size)).split([self.queries, self.kv, self.kv], 1)

    def per_query(self, cached: torch.Tensor) -> torch.Tensor:
        """`[B, kv, K, size]` as `[B, queries, K, size]`."""
        repeated = cached if self.group == 1 else cached.repeat_interleave(self.group, 1)
        return repeated[:, self.group_offset : self.group_offset + self.queries]


def _shared_fields(step: Step, layer: int, heads: Heads, qkv: torch.Tensor) -> dict[str, object]:
    return {
        "step": step.header,
        "tokens": step.tokens,
        "cache": step.cache_layers[layer],
        "rows": len(qkv),
        "heads": heads.queries,
        "kv_heads": heads.kv,
        "head_size": heads.size,
        "qkv": qkv,
    }


class RopeOp(BaseOp):
    name = "rope"

    def forward(
        self,
        step: Step,
        layer: int,
        heads: Heads,
        qkv: torch.Tensor,
        cache_dtype: torch.dtype,
        gains: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> None:
        """Norms (with `gains`) and turns the queries and keys in `qkv`, and writes keys and values to the cache."""
        check_rows(step.tokens.device, len(step.tokens), qkv=(qkv, heads.qkv_width))
        if self._backend(qkv.device) == "torch":
            submit_python(lambda: self._reference(step, layer, heads, qkv, gains))
            return
        self._launch(
            "rope",
            cache_dtype,
            qkv.device,
            **_shared_fields(step, layer, heads, qkv),
            rotary_dim=step.turns.shape[1],
            turns=step.turns,
            every_two=self.config.rotate_every_two,
            query_gain=gains and gains[0],
            key_gain=gains and gains[1],
            epsilon=self.config.layer_norm_eps,
        )

    def _reference(
        self, step: Step, layer: int, heads: Heads, qkv: torch.Tensor, gains: tuple[torch.Tensor, torch.Tensor] | None
    ) -> None:
        if self.name not in step.derived:
            step.derived[self.name] = step.column(ROW), step.column(SLOT), *step.turns[: step.count, None].chunk(2, -1)
        cache_rows, slots, *turns = step.derived[self.name]
        rows = qkv[: step.count]
        queries, keys, values = heads.split(rows)
        for x, gain in zip((queries, keys), gains or (), strict=False):
            x[:] = F.rms_norm(x, x.shape[-1:], gain, self.config.layer_norm_eps)
        if width := step.turns.shape[1]:
            cos, sin = turns
            x = rows.unflatten(1, (-1, heads.size))[:, : heads.queries + heads.kv, :width]
            a, b = (x[..., 0::2], x[..., 1::2]) if self.config.rotate_every_two else x.chunk(2, -1)
            a_sin = a * sin
            a.mul_(cos).addcmul_(b, sin, value=-1)
            b.mul_(cos).add_(a_sin)
        for cached, new in zip(step.cache.layers[layer], (keys, values), strict=True):
            cached[cache_rows, :, slots] = new.to(cached.dtype)


@dataclass(frozen=True)
class Scoring:
    """A score is `scale * q . k + slopes[h] * (key slot - query slot)`; a `window` above 0 limits the keys."""

    scale: float
    slopes: torch.Tensor | None = None
    window: int = 0


class AttentionOp(BaseOp):
    name = "attention"

    def forward(
        self,
        step: Step,
        layer: int,
        heads: Heads,
        qkv: torch.Tensor,
        cache_dtype: torch.dtype,
        scoring: Scoring,
        out: torch.Tensor,
    ) -> None:
        """Each token attends to its range of keys. One that has none gets zeros."""
        check_rows(step.tokens.device, len(step.tokens), qkv=(qkv, heads.qkv_width))
        check_rows(qkv.device, len(qkv), out=(out, heads.queries * heads.size))
        where = self._backend(qkv.device)
        if where == "torch":
            submit_python(partial(_attend_in_groups if qkv.is_cuda else _attend, step, layer, heads, qkv, scoring, out))
            return
        fields = _shared_fields(step, layer, heads, qkv) | dict(
            group=heads.group,
            group_offset=heads.group_offset,
            out=out,
            slopes=scoring.slopes,
            scale=scoring.scale,
            window=scoring.window,
        )
        if where == "cpu":
            exact = cache_dtype != torch.bfloat16 and self.config.dtype != torch.int8
            self._launch("attention", cache_dtype, qkv.device, **fields, exact=exact)
            return

        def decode(rows: int) -> None:
            self._launch("attention", cache_dtype, qkv.device, **fields | _split_fields(rows, heads, qkv.device))

        def choose() -> None:
            if heads.size <= _CUDA_HEAD_SIZE and step.count <= _FEW_TOKENS * len(sequence_starts(step.table)):
                decode(step.count)
            else:
                _attend_in_groups(step, layer, heads, qkv, scoring, out)

        if heads.size <= _CUDA_HEAD_SIZE and len(qkv) <= GRAPH_ROWS:
            decode(len(qkv))
        else:
            submit_python(choose)


def _split_fields(rows: int, heads: Heads, device: torch.device) -> dict[str, object]:
    """Splits each token's keys until every multiprocessor has about four blocks. A block takes up to 4 heads."""
    blocks = max(rows, 1) * heads.kv * -(-heads.group // 4)
    splits = min(-(-4 * backend.multiprocessors(device) // blocks), 32)
    if splits == 1:
        return {"rows": rows, "splits": 1, "partials": None, "arrivals": None}
    partials = scratch(rows * heads.queries * splits * (heads.size + 2), torch.float32, device)
    arrivals = scratch(rows * heads.queries, torch.int32, device)
    return {"rows": rows, "splits": splits, "partials": partials, "arrivals": arrivals}


def _attend_in_groups(
    step: Step, layer: int, heads: Heads, qkv: torch.Tensor, scoring: Scoring, out: torch.Tensor
) -> None:
    key = heads, scoring.window, scoring.slopes is not None
    if key not in step.derived:
        kv_heads = (torch.arange(heads.queries, device=qkv.device)[:, None] + heads.group_offset) // heads.group
        step.derived[key] = kv_heads, sdpa.groups(step.table, *key[1:], qkv.device)
    kv_heads, groups = step.derived[key]
    queries, results = heads.split(qkv)[0], out[: step.count].zero_().unflatten(1, (-1, heads.size))
    for group in groups:
        sdpa.attend(group, queries, step.cache.layers[layer], kv_heads, scoring.scale, scoring.slopes, results)


class _Run(NamedTuple):
    """Sequences in neighbouring cache rows whose tokens see the same slots, and so share one SDPA call."""

    tokens: slice
    rows: slice
    keys: slice
    mask: torch.Tensor | None


def _runs(table: Table, scoring: Scoring, device: torch.device) -> Iterator[_Run]:
    sequences = np.split(table, sequence_starts(table)[1:]) if len(table) else []
    start = 0
    for _, group in groupby(
        enumerate(sequences), lambda each: (each[1][0, ROW] - each[0], each[1][:, SLOT:].tobytes())
    ):
        own, *others = (tokens for _, tokens in group)
        first = np.maximum(own[:, FIRST], own[:, SLOT] + 1 - scoring.window) if scoring.window else own[:, FIRST]
        slots = np.arange(first.min(), own[:, LAST].max())
        seen = (slots >= first[:, None]) & (slots < own[:, LAST, None])
        mask = None if seen.all() else torch.from_numpy(seen).to(device)
        if scoring.slopes is not None:
            bias = scoring.slopes[:, None, None] * torch.from_numpy(slots - own[:, SLOT, None]).to(device)
            mask = (bias if mask is None else bias.masked_fill(~mask, -torch.inf))[None]
        row, count, low = int(own[0, ROW]), 1 + len(others), int(first.min())
        yield _Run(
            slice(start, start := start + count * len(own)), slice(row, row + count), slice(low, low + len(slots)), mask
        )


def _attend(step: Step, layer: int, heads: Heads, qkv: torch.Tensor, scoring: Scoring, out: torch.Tensor) -> None:
    """Reads the cache where it lies, and no slot of it that is unwritten."""
    key = scoring.window, scoring.slopes is not None
    if key not in step.derived:
        step.derived[key] = list(_runs(step.table, scoring, qkv.device))
    whole_groups = heads.group_offset == 0 and heads.queries == heads.kv * heads.group
    for run in step.derived[key]:
        if run.keys.start == run.keys.stop:
            out[run.tokens] = 0
            continue
        keys, values = (part[run.rows, :, run.keys].float() for part in step.cache.layers[layer])
        if not whole_groups:
            keys, values = heads.per_query(keys), heads.per_query(values)
        shape = (len(keys), -1, heads.queries, heads.size)
        queries = qkv[run.tokens, : heads.queries * heads.size].view(shape).transpose(1, 2)
        result = F.scaled_dot_product_attention(queries, keys, values, run.mask, scale=scoring.scale, enable_gqa=True)
        out[run.tokens].view(shape).copy_(result.transpose(1, 2))
