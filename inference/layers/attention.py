"""Self-attention, with its heads split over the ranks."""

from collections.abc import Sequence

import torch
from torch import nn

from ..ops import SoftmaxOp
from ..ops.plan.attention import AttentionOp
from ..ops.plan.heads import AttentionRules, Heads
from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..ops.plan.rope_and_cache import RopeAndCacheOp, Rotary
from ..runtime.kv_cache import CacheShape
from ..runtime.step import DenseMask, Step
from ..runtime.target import Target
from ..spec import AttentionSpec, RopeSpec
from ..weights.entries import share_heads, sublayer_name
from ..weights.store import WeightStore
from .arena import Arena
from .positions import alibi_slopes
from .row_parallel import RowParallelLinear


class Attention(nn.Module):
    def __init__(
        self, spec: AttentionSpec, layer: int, ropes: Sequence[RopeSpec], store: WeightStore, target: Target
    ) -> None:
        super().__init__()
        name, group = sublayer_name(layer, spec), spec.heads // spec.kv_heads
        own, kv = share_heads(spec, store.ranks)
        self.layer, self.own_heads = layer, own
        self._all_heads, self._ranks, self._precision = spec.heads, store.ranks, store.precision
        self.heads = Heads(len(own), len(kv), spec.head_size, group, own.start % group)
        self.cache_shape = CacheShape(len(kv), spec.head_size, store.precision.dtype, target.device)
        self._qkv, self._context = ("qkv", self.heads.qkv_width), ("context", len(own) * spec.head_size)
        self.scratch = self._qkv, self._context

        gains = []
        for part, norm in zip(("query_norm", "key_norm"), spec.qk_norms or (), strict=False):
            gain = store.gain_and_shift(f"{name}.{part}", norm)[0]
            gains.append(
                torch.ones(spec.head_size, dtype=torch.float32, device=target.device) if gain is None else gain
            )
        interleaved = spec.rope is not None and ropes[spec.rope].interleaved
        self.rotary = Rotary(spec.rope, interleaved, tuple(gains), spec.qk_epsilon)
        slopes = alibi_slopes(spec.heads)[own.start : own.stop].to(target.device, copy=True) if spec.alibi else None
        self.rules = AttentionRules(spec.scale, slopes, spec.window)

        self.qkv, self.out = store.matrices[f"{name}.qkv"], RowParallelLinear(f"{name}.out", store, target)
        self.linear, self.rope_and_cache = LinearOp(target), RopeAndCacheOp(target)
        self.attention, self.softmax = AttentionOp(target), SoftmaxOp(_target=target)

    def project(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        """The queries, keys and values of `norm(x)`. The last two also go to the cache."""
        qkv = arena[self._qkv]
        self.linear(x, self.qkv, qkv, step=arena.step, norm=norm)
        self.rope_and_cache(arena.step, self.layer, self.heads, qkv, self.cache_shape.dtype, self.rotary)
        return qkv

    def forward(
        self, arena: Arena, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        step, qkv, context = arena.step, self.project(arena, x, norm), arena[self._context]
        if step.dense is None:
            self.attention(step, self.layer, self.heads, qkv, self._precision, self.rules, context)
        else:
            context[: step.count] = self._attend_densely(step, qkv[: step.count], step.dense)
        self.out(step, context, residual, out)

    def _attend_densely(self, step: Step, qkv: torch.Tensor, dense: DenseMask) -> torch.Tensor:
        """The general path, which holds all `[B, heads, Q, K]` scores. It is never recorded."""
        cached = step.cache.read(self.layer, slice(None), slice(dense.bias.shape[-1]))
        keys, values = (self.heads.per_query(part.float()) for part in cached)
        queries = self.heads.split(qkv)[0].unflatten(0, (len(keys), -1)).transpose(1, 2)
        weights = self.rules.dense_weights(self.softmax, queries @ keys.mT, dense, self._own_bias(dense.bias))
        if dense.probabilities is not None:
            dense.probabilities.append(self._of_all_heads(weights).to(self._precision.dtype))
        return (weights @ values).transpose(1, 2).flatten(0, 1).flatten(1)

    def _own_bias(self, bias: torch.Tensor) -> torch.Tensor:
        if bias.shape[1] not in (1, self._all_heads):
            raise ValueError(f"attention_mask has {bias.shape[1]} heads, not 1 or {self._all_heads}")
        return bias if bias.shape[1] == 1 else bias[:, self.own_heads.start : self.own_heads.stop]

    def _of_all_heads(self, weights: torch.Tensor) -> torch.Tensor:
        """Gathers by a sum with zeros, since the ranks' parts may differ in size."""
        if self._ranks.size == 1:
            return weights
        gathered = weights.new_zeros(len(weights), self._all_heads, *weights.shape[2:])
        gathered[:, self.own_heads.start : self.own_heads.stop] = weights
        self._ranks.all_reduce(gathered)
        return gathered
