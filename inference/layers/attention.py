"""Self-attention and cross-attention, with their heads split over the ranks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from ..batching.step import DenseMask, Step
from ..cache.layout import ModelStates
from ..ops import SoftmaxOp
from ..ops.plan.attention import AttentionOp, QueryOnlyAttentionOp
from ..ops.plan.collectives import all_reduce
from ..ops.plan.heads import AttentionParams, DistanceBiases, Heads, PositionVectors
from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..ops.plan.padding import FillPaddingOp, is_padding
from ..ops.plan.rope_and_cache import MeanSquaresOp, RopeAndCacheOp, Rotary
from ..runtime.target import Target
from ..spec import (
    AttentionSpec,
    CrossAttentionSpec,
    DisentangledPositions,
    PagedKV,
    RopeSpec,
    SharedKV,
    SinusoidalPositions,
)
from ..weights.entries import share_heads
from ..weights.entries.attention import POSITION_TABLE
from ..weights.store import WeightStore
from .arena import Arena
from .op import SublayerOp
from .positions import alibi_slopes
from .row_parallel import RowParallelLinear
from .sinusoidal_positions import SinusoidalPositionKeys

_MEAN_SQUARES = "mean_squares", 2


class _AttentionBase(SublayerOp):
    """The part that self- and cross-attention share: from this rank's queries to its part of the result."""

    rules: AttentionParams
    attention: AttentionOp
    cache_index: int
    """Which of a step's KV caches it reads."""
    _masks_padded_queries = False
    _position_keys: SinusoidalPositionKeys | None = None

    def __init__(self, name: str, spec: AttentionSpec | CrossAttentionSpec, store: WeightStore, target: Target) -> None:
        super().__init__()
        group, (own, kv) = spec.heads // spec.kv_heads, share_heads(spec, store.ranks)
        self.own_heads = own
        self._all_heads, self._ranks, self._precision = spec.heads, store.ranks, store.precision
        self.heads = Heads(len(own), len(kv), spec.head_size, group, own.start % group)
        self._context = "context", len(own) * spec.head_size
        self.linear, self.rope_and_cache = LinearOp(target), RopeAndCacheOp(target)
        self.fill_padding = FillPaddingOp(target)
        self.softmax, self.out = SoftmaxOp(_target=target), RowParallelLinear(f"{name}.out", store, target)

    def _cache_layer(self, arena: Arena) -> int | None:
        """Return the cache that holds this pass's keys and values, or None if they stay where they were projected."""
        return self.cache_index

    def _attend(self, arena: Arena, step: Step, qkv: torch.Tensor) -> torch.Tensor:
        context, rules = arena[self._context], self.rules
        if self._position_keys is not None:
            rules = replace(rules, positions=self._position_keys.project(arena))
        if step.dense is None:
            self.attention(step, self._cache_layer(arena), self.heads, qkv, self._precision, rules, context)
            if self._masks_padded_queries:
                self.fill_padding(step, context, qkv[:, -context.shape[1] :])
        else:
            context[: step.count] = self._attend_densely(step, qkv[: step.count], step.dense, rules)
        return context

    def _attend_densely(self, step: Step, qkv: torch.Tensor, dense: DenseMask, rules: AttentionParams) -> torch.Tensor:
        """Take the general path, which holds all `[B, heads, Q, K]` scores. It is never recorded."""
        cached = step.cache.read(self.cache_index, slice(None), slice(dense.bias.shape[-1]))
        keys, values = (self.heads.per_query(part.float()) for part in cached)
        queries = self.heads.queries_of(qkv).unflatten(0, (len(keys), -1)).transpose(1, 2)
        bias = self._own_bias(dense.local_bias if rules.window and dense.local_bias is not None else dense.bias)
        weights = rules.dense_weights(self.softmax, queries, keys, dense, bias, step.two_sided)
        if self._masks_padded_queries:
            padding = torch.from_numpy(is_padding(step.table)).to(weights.device)
            weights.masked_fill_(padding.view(len(keys), 1, -1, 1), 1 / weights.shape[-1])
        if dense.probabilities is not None:
            dense.probabilities.append(self._gather_heads(weights).to(self._precision.dtype))
        context = (weights @ values).transpose(1, 2).flatten(0, 1).flatten(1)
        self.heads.apply_gate(qkv, context)
        return context

    def _own_bias(self, bias: torch.Tensor) -> torch.Tensor:
        if bias.shape[1] not in (1, self._all_heads):
            raise ValueError(f"attention_mask has {bias.shape[1]} heads, not 1 or {self._all_heads}")
        return bias if bias.shape[1] == 1 else bias[:, self.own_heads.start : self.own_heads.stop]

    def _gather_heads(self, weights: torch.Tensor) -> torch.Tensor:
        if self._ranks.size == 1:
            return weights
        gathered = weights.new_empty(len(weights), self._all_heads, *weights.shape[2:])
        self._ranks.all_gather(weights.flatten(1).contiguous(), gathered.flatten(1), weights.shape[2:].numel())
        return gathered


class Attention(_AttentionBase):
    def __init__(
        self,
        spec: AttentionSpec,
        name: str,
        layer: int,
        states: ModelStates,
        store: WeightStore,
        target: Target,
        ropes: Sequence[RopeSpec],
    ) -> None:
        super().__init__(name, spec, store, target)
        self.heads = replace(self.heads, gate_size=spec.gate_size, values_from_keys=spec.values_from_keys)
        state, shares_kv = spec.state, isinstance(spec.state, SharedKV)
        self.cache_index = states.add(
            layer, replace(state, kv_heads=self.heads.kv) if isinstance(state, PagedKV) else state
        )
        self._projected_heads = replace(self.heads, kv=0) if shares_kv else self.heads
        self._qkv, own = ("qkv", self._projected_heads.qkv_width), self.own_heads
        self.scratch = [self._qkv, self._context]
        self._totals = None
        """The query heads and the KV heads of all ranks, if one norm spans them."""
        if spec.qk_norm is not None and spec.qk_norm.scope == "all_heads":
            self._totals = spec.heads, spec.kv_heads
            self.scratch.append(_MEAN_SQUARES)

        interleaved = spec.rope is not None and ropes[spec.rope].interleaved
        norm = _head_norm(spec, name, store, target.device)
        self.rotary = Rotary(spec.rope, interleaved, norm, spec.clip, spec.value_norm_epsilon, spec.query_growth)
        slopes = alibi_slopes(spec.heads)[own.start : own.stop].to(target.device, copy=True) if spec.alibi else None
        sinks = None if spec.sinks is None else store.tensors[f"{name}.sinks.weight"][own.start : own.stop]
        biases, positions = _distance_biases(spec, name, store), _position_vectors(spec, name, store, self.heads)
        self.rules = AttentionParams(spec.scale, slopes, spec.window, biases, spec.soft_cap, sinks, positions)
        self._masks_padded_queries = spec.masks_padded_queries

        self.qkv = store.matrices[f"{name}.qkv"]
        if isinstance(spec.disentangled, SinusoidalPositions):
            self._position_keys = SinusoidalPositionKeys(spec.disentangled, name, store, target, self.heads, own)
            self.qkv = self._position_keys.with_query_bias(self.qkv)
            self.scratch += self._position_keys.scratch
        self.attention, self.mean_squares = (
            (QueryOnlyAttentionOp if shares_kv else AttentionOp)(target),
            MeanSquaresOp(target),
        )
        changes_values = spec.values_from_keys or spec.clip or spec.value_norm_epsilon is not None
        self._can_skip_cache = not changes_values and all(
            op.has_cpu_kernel(target.device) for op in (self.rope_and_cache, self.attention)
        )

    def _cache_layer(self, arena: Arena) -> int | None:
        return None if self._can_skip_cache and arena.needs_no_cache else self.cache_index

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        step, qkv, squares = arena.step, arena[self._qkv], None
        self.linear(x, self.qkv, qkv, step=step, norm=norm)
        if self._totals is not None:
            squares = arena[_MEAN_SQUARES]
            self.mean_squares(step, self._projected_heads, self._totals, qkv, squares)
            all_reduce(self._ranks, step, squares)
        self.rope_and_cache(step, self._cache_layer(arena), self._projected_heads, qkv, self.rotary, squares)

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        step = arena.windowed_step if self.rules.window else arena.step
        self.out(arena.step, self._attend(arena, step, arena[self._qkv]), residual, out)


class CrossAttention(_AttentionBase):
    def __init__(
        self, spec: CrossAttentionSpec, name: str, layer: int, states: ModelStates, store: WeightStore, target: Target
    ) -> None:
        super().__init__(name, spec, store, target)
        self.cache_index = states.add(layer, replace(spec.state, kv_heads=self.heads.kv))
        self._kv_heads = replace(self.heads, queries=0)
        self._queries, self._kv = ("qkv", self._context[1]), ("qkv", self._kv_heads.qkv_width)
        self.scratch = [self._queries, self._kv, self._context]
        self.query, self.kv = store.matrices[f"{name}.query"], store.matrices[f"{name}.kv"]
        self.rules, self.attention = AttentionParams(spec.scale), QueryOnlyAttentionOp(target)

    def write_cache(self, arena: Arena) -> None:
        """Project the encoder's output in `arena.hidden` to keys and values, and write them to the cache."""
        assert arena.cross_step is not None
        self.linear(arena.hidden, self.kv, arena[self._kv], step=arena.cross_step)
        self.rope_and_cache(arena.cross_step, self.cache_index, self._kv_heads, arena[self._kv], Rotary())

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        self.linear(x, self.query, arena[self._queries], step=arena.step, norm=norm)

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        assert arena.cross_step is not None
        self.out(arena.cross_step, self._attend(arena, arena.cross_step, arena[self._queries]), residual, out)


def _head_norm(spec: AttentionSpec, name: str, store: WeightStore, device: torch.device) -> Norm | None:
    """Return the norm with a gain and a shift for each of this rank's query heads, and then for its key heads."""
    if (norm := spec.qk_norm) is None:
        return None
    queries = store.gain_and_shift(f"{name}.query_norm", norm.queries)
    keys = store.gain_and_shift(f"{name}.key_norm", norm.keys) if norm.keys and spec.kv_source is None else (None, None)

    def own_rows(pair: tuple[torch.Tensor | None, ...], absent: float) -> torch.Tensor:
        parts = []
        for values, total, own in zip(pair, (spec.heads, spec.kv_heads), share_heads(spec, store.ranks), strict=True):
            values = torch.full((spec.head_size,), absent, dtype=torch.float32) if values is None else values
            parts.append(values.to(device).view(-1, spec.head_size).expand(total, -1)[own.start : own.stop])
        return torch.cat(parts) if spec.kv_source is None else parts[0].contiguous()

    gains, shifts = zip(queries, keys, strict=True)
    shift = None if all(part is None for part in shifts) else own_rows(shifts, 0)
    return Norm(norm.queries.kind, own_rows(gains, 1), shift, norm.queries.epsilon)


def _distance_biases(spec: AttentionSpec, name: str, store: WeightStore) -> DistanceBiases | None:
    if (bias := spec.relative_bias) is None:
        return None
    table, own = store.tensors[f"{name}.relative_bias.weight"], share_heads(spec, store.ranks)[0]
    return DistanceBiases.of(bias.path, table[list(bias.buckets), own.start : own.stop].T)


def _position_vectors(spec: AttentionSpec, name: str, store: WeightStore, heads: Heads) -> PositionVectors | None:
    """Project the relative position embeddings for this rank's heads. They do not depend on the input."""
    if not isinstance(positions := spec.disentangled, DisentangledPositions):
        return None
    table, norm = store.tensors[f"{POSITION_TABLE}.weight"], positions.norm
    if max(positions.buckets) >= len(table):
        raise ValueError(f"{positions.path} has {len(table)} rows, but needs {max(positions.buckets) + 1}")
    if norm is not None:
        table = Norm.stored(f"{POSITION_TABLE}_norm", norm, store)(table)
    matrix = store.matrices[f"{name}.qkv" if positions.projection is None else f"{name}.positions"]
    rows = 2 * heads.queries * heads.size
    with torch.autocast(table.device.type, enabled=False):
        projected = F.linear(table, matrix[0:rows], None if matrix.bias is None else matrix.bias[:rows])
    queries, keys = projected.view(len(table), 2, heads.queries, heads.size).permute(1, 2, 0, 3)
    return PositionVectors.of(keys, queries, positions.buckets)
