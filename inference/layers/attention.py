"""The attention half of a block, with its heads split over the ranks."""

from dataclasses import dataclass

import torch
from torch import nn

from ..ops import SoftmaxOp
from ..ops.plan.attention import AttentionOp, RopeOp, Scoring
from ..ops.plan.linear import LinearOp
from ..runtime.kv_cache import CacheShape
from ..runtime.step import DenseMask
from .arena import Arena
from .positions import alibi_slopes
from .sharding import SummedProjection, check_shape, share_heads, take_rows
from .storage import Affine, Storage


@dataclass(frozen=True)
class AttentionWeights:
    qkv: Affine
    """The rows of all query heads, then of all key heads, then of all value heads."""
    out: Affine
    norm: Affine | None = None
    query_norm: Affine | None = None
    key_norm: Affine | None = None


class Attention(nn.Module):
    def __init__(self, storage: Storage, weights: AttentionWeights, layer: int) -> None:
        super().__init__()
        config = storage.config
        size = config.head_size
        check_shape("QKV", weights.qkv, (config.heads + 2 * config.kv_heads) * size, config.hidden_size)
        check_shape("attention output", weights.out, config.hidden_size, config.heads * size)
        queries, kv, self.heads = share_heads(config, storage.ranks)
        parts = [(0, queries), (config.heads, kv), (config.heads + config.kv_heads, kv)]
        rows = [((base + heads.start) * size, (base + heads.stop) * size) for base, heads in parts]

        self.layer, self.own_heads = layer, queries
        self._ranks, self._all_heads = storage.ranks, config.heads
        self.cache_shape = CacheShape(len(kv), size, storage.dtype, storage.device)
        self.norm = storage.norm(weights.norm)
        self.qkv = storage.matrix(take_rows(weights.qkv, rows))
        self.out = SummedProjection(storage, weights.out, queries.start * size, queries.stop * size)
        self.gains = None
        if weights.query_norm and weights.key_norm:
            self.gains = storage.gain(weights.query_norm.weight), storage.gain(weights.key_norm.weight)
        scale = size**-0.5 if config.scale_attention else 1.0
        self._slopes = alibi_slopes(config.heads).to(storage.device) if config.alibi else None
        self.scoring = Scoring(
            scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale,
            None if self._slopes is None else self._slopes[queries.start : queries.stop].clone(),
            config.window(layer),
        )
        self.linear, self.rope, self.attention = LinearOp(config), RopeOp(config), AttentionOp(config)
        self.softmax = SoftmaxOp(config)

    def project(self, arena: Arena, x: torch.Tensor) -> None:
        """Makes the queries, and puts the keys and values in the cache."""
        self.linear(x, self.qkv, arena.qkv, step=arena.step, norm=self.norm)
        self.rope(arena.step, self.layer, self.heads, arena.qkv, self.cache_shape.dtype, self.gains)

    def forward(self, arena: Arena, x: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        step, dtype = arena.step, self.cache_shape.dtype
        self.project(arena, x)
        if step.dense is None:
            self.attention(step, self.layer, self.heads, arena.qkv, dtype, self.scoring, arena.context)
        else:
            self._attend_densely(arena, step.dense)
        self.out(step, arena.context, residual, out)

    def _attend_densely(self, arena: Arena, dense: DenseMask) -> None:
        """The general path, which holds all `[B, heads, Q, K]` scores. It is never recorded."""
        step, scoring, length = arena.step, self.scoring, dense.bias.shape[-1]
        keys, values = (self.heads.per_query(part[:, :, :length].float()) for part in step.cache.layers[self.layer])
        queries = self.heads.split(arena.qkv[: step.count])[0].unflatten(0, (len(keys), -1)).transpose(1, 2)
        scores = queries @ keys.mT
        alibi = None
        if self._slopes is not None:
            alibi = (self._slopes[:, None] * dense.key_positions[:, None]).view(-1, 1, length)
        weights = self.softmax(
            scores,
            self._own_bias(dense.bias),
            alibi,
            triangular=dense.causal,
            local_attention=dense.windowed and scoring.window > 0,
            window_size=max(scoring.window, 1),
            layer_scale=scoring.scale,
            head_offset=self.own_heads.start,
            out=scores,
        )
        if dense.probabilities is not None:
            dense.probabilities.append(self._of_all_heads(weights).to(self.cache_shape.dtype))
        arena.context[: step.count] = (weights @ values).transpose(1, 2).flatten(0, 1).flatten(1)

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
