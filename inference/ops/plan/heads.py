"""One rank's attention heads, and the rules for masking and scoring keys.

The rules are written once for torch, here, and once for the kernels, in csrc/inference/params/attention.h.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...batching.step import DenseMask, Integers, Step
from ...runtime.abi import BIAS_PADDING, Table
from ..softmax import SoftmaxOp


@dataclass(frozen=True)
class Heads:
    """The head counts and head size on one rank. Query head `h` reads KV head `(h + group_offset) // group`."""

    queries: int
    kv: int
    size: int
    group: int
    group_offset: int = 0
    gate_size: int = 0
    """How many logits each query head's output gate has: 0, 1 or `size`. They end each row of `qkv`."""
    values_from_keys: bool = False
    """The rows of `qkv` have no value heads."""

    @property
    def qkv_width(self) -> int:
        return (self.queries + (1 if self.values_from_keys else 2) * self.kv) * self.size + self.gates_width

    @property
    def gates_width(self) -> int:
        return self.queries * self.gate_size

    def apply_gate(self, qkv: torch.Tensor, context: torch.Tensor) -> None:
        """Multiply the `[n, queries * size]` results by the sigmoid of their gates, if there are any, in place."""
        if self.gate_size:
            gates = qkv[:, -self.gates_width :].unflatten(1, (-1, self.gate_size))
            context.unflatten(1, (-1, self.size)).mul_(gates.sigmoid())

    def queries_of(self, qkv: torch.Tensor) -> torch.Tensor:
        """Return the `[n, queries, size]` queries, which are at the start of each row of `qkv`."""
        return qkv[:, : self.queries * self.size].unflatten(1, (-1, self.size))

    def per_query(self, cached: torch.Tensor) -> torch.Tensor:
        """Repeat the KV heads for their query heads: `[B, kv, K, size]` to `[B, queries, K, size]`."""
        if self.kv == 1:  # A copy for each head would undo the compression of latent attention's cache.
            return cached.expand(-1, self.queries, -1, -1)
        repeated = cached if self.group == 1 else cached.repeat_interleave(self.group, 1)
        return repeated[:, self.group_offset : self.group_offset + self.queries]

    def kernel_fields(self, step: Step, layer: int | None, qkv: torch.Tensor) -> dict[str, Any]:
        """Return the params fields that the attention and RoPE kernels share."""
        return {
            "step": step.header,
            "tokens": step.tokens,
            "cache": None if layer is None else step.cache_layers[layer],
            "rows": len(qkv),
            "heads": self.queries,
            "kv_heads": self.kv,
            "head_size": self.size,
            "qkv": qkv,
            "qkv_width": qkv.shape[1],
        }


@dataclass(frozen=True)
class DistanceBiases:
    """A relative position bias: a learned score for each of this rank's heads and each query-key distance."""

    name: str
    """Layers with the same name have the same values."""
    values: torch.Tensor
    """The biases as the kernels read them: fp32 `[heads, 2 * reach + 1]`, from the distance `reach` down to `-reach`.
    Both ends are padded with copies of the outermost value."""

    @classmethod
    def of(cls, name: str, by_distance: torch.Tensor) -> "DistanceBiases":
        """Build the biases from a `[heads, 2 * n + 1]` table for the distances from -n to n."""
        return cls(name, F.pad(by_distance.flip(1), (BIAS_PADDING, BIAS_PADDING), mode="replicate").contiguous())

    @property
    def reach(self) -> int:
        return self.values.shape[1] // 2

    def at(self, distances: torch.Tensor) -> torch.Tensor:
        """Look up the `[B, heads, Q, K]` biases for `[B, 1, Q, K]` distances."""
        return self.values[:, (self.reach - distances[:, 0]).clamp(0, 2 * self.reach)].transpose(0, 1)


@dataclass(frozen=True)
class PositionVectors:
    """Disentangled attention's position keys and position queries, for this rank's heads."""

    values: torch.Tensor
    """fp32 `[2, heads, buckets, size]`: the position keys, then the position queries."""
    buckets: torch.Tensor
    """int32 `[2 * reach + 1]`: the bucket of each distance, from `reach` down to `-reach`."""

    @classmethod
    def of(cls, keys: torch.Tensor, queries: torch.Tensor, by_distance: Sequence[int]) -> "PositionVectors":
        """`by_distance` has the buckets of the distances from -n to n."""
        buckets = list(reversed(by_distance))
        if buckets != sorted(buckets) or not 0 <= buckets[0] <= buckets[-1] < keys.shape[1]:
            raise ValueError(f"The buckets must be rows of the {keys.shape[1]} positions, and fall as distances rise")
        return cls(torch.stack([keys, queries]), torch.tensor(buckets, dtype=torch.int32, device=keys.device))

    @property
    def reach(self) -> int:
        return len(self.buckets) // 2

    def products(self, queries: torch.Tensor, keys: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        """Return what the positions add to the `[B, heads, Q, K]` products, given `[B or 1, 1, Q, K]` distances."""
        buckets = self.buckets[(self.reach - distances).clamp(0, 2 * self.reach)].long().expand(*queries.shape[:-1], -1)
        of_queries, of_keys = queries @ self.values[0].mT, self.values[1] @ keys.mT
        return of_queries.gather(-1, buckets) + of_keys.gather(-2, buckets)


@dataclass(frozen=True)
class AttentionParams:
    """How attention scores and masks keys. With d the key's slot minus the query's, a score is `soft_capped(scale * q .
    k) + biases[h, d] + slopes[h] * d`. A `window` above 0 is a sliding window."""

    scale: float
    slopes: torch.Tensor | None = None
    """The ALiBi slopes of this rank's heads."""
    window: int = 0
    biases: DistanceBiases | None = None
    soft_cap: float = 0.0
    sinks: torch.Tensor | None = None
    """For each of this rank's heads, the score of one more key, whose value is zero."""
    positions: PositionVectors | None = None
    """If given, `q . k` has their two further terms."""

    @property
    def fits_sdpa(self) -> bool:
        """Whether torch's SDPA can compute the result. If not, `attend_explicitly` does."""
        return not self.soft_cap and self.sinks is None and self.positions is None

    @property
    def is_plain(self) -> bool:
        """Whether SDPA needs no more than a boolean mask."""
        return self.slopes is None and self.biases is None and self.fits_sdpa

    @property
    def mask_key(self) -> tuple[Any, ...]:
        """A cache key for masks: layers with equal heads and an equal key have the same masks in a step."""
        return self.window, self.slopes is None, self.biases and self.biases.name, self.is_plain

    def kernel_fields(self) -> dict[str, Any]:
        biases, reach = (None, 0) if self.biases is None else (self.biases.values, self.biases.reach)
        fields = vars(self) | {"biases": biases, "reach": reach, "buckets": None, "bucket_count": 0}
        if (positions := self.positions) is not None:
            fields |= {"positions": positions.values, "reach": positions.reach}
            fields |= {"buckets": positions.buckets, "bucket_count": positions.values.shape[2]}
        return fields

    def visible_keys(self, table: Table, two_sided: bool) -> tuple[Integers, Integers]:
        """Return `(first, last)`: each token attends to the cache slots in `[first, last)`."""
        first, last, slot = table["first"], table["last"], table["slot"]
        if self.window and two_sided:
            return np.maximum(first, slot - self.window), np.minimum(last, slot + self.window + 1)
        return np.maximum(first, slot + 1 - self.window) if self.window else first, last

    def mask(
        self, keys: torch.Tensor, first: torch.Tensor, last: torch.Tensor, query_slot: torch.Tensor
    ) -> torch.Tensor:
        """Build an SDPA mask from the `[K]` key slots and each query's key range and slot, all `[B, 1, Q, 1]`. The mask
        is boolean if `is_plain`, and additive otherwise."""
        visible = (keys >= first) & (keys < last)
        if self.is_plain:
            return visible
        bias = keys.new_zeros((), dtype=torch.float32) if self.biases is None else self.biases.at(keys - query_slot)
        if self.slopes is not None:
            bias = bias + self.slopes[:, None, None] * (keys - query_slot)
        return torch.where(visible, bias, -torch.inf)

    def attend_explicitly(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        """Attend with all scores in memory. The inputs are `[B, heads, length, size]`; the result is fp32. `slots` has
        each query's own slot, counted from the first of `keys`, as `[B or 1, 1, Q, 1]`."""
        scores = self._scale_and_cap(self._products(queries.float(), keys.float(), slots)).add_(mask)
        weights = scores.softmax(-1)
        if self.sinks is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - self.sinks[:, None, None]).sigmoid()
        return weights.masked_fill_(mask.isneginf(), 0) @ values.float()  # A query that sees no key gets zeros.

    def dense_weights(
        self,
        softmax: SoftmaxOp,
        queries: torch.Tensor,
        keys: torch.Tensor,
        dense: DenseMask,
        bias: torch.Tensor,
        two_sided: bool,
    ) -> torch.Tensor:
        """Return the `[B, heads, Q, K]` attention weights. `bias` is the mask for these heads."""
        key_slots = torch.arange(keys.shape[2], device=keys.device)
        slots = key_slots[None, None, len(key_slots) - queries.shape[2] :, None]
        products, alibi, windowed = self._products(queries, keys, slots), None, dense.windowed and self.window > 0
        if self.slopes is not None:
            alibi = (self.slopes[:, None] * dense.key_positions[:, None]).view(-1, 1, len(key_slots))
        if self.biases is not None or (windowed and two_sided):
            distances = key_slots - slots
            if self.biases is not None:
                bias = bias + self.biases.at(distances)
            if windowed and two_sided:
                bias = torch.where(distances.abs() <= self.window, bias, -torch.inf)
        scores = None if self.sinks is None else self._scale_and_cap(products.clone()).add_(bias)
        weights = softmax(
            self._scale_and_cap(products) if self.soft_cap else products,
            bias,
            alibi,
            triangular=dense.causal,
            local_attention=windowed and not two_sided,
            window_size=max(self.window, 1),
            layer_scale=1.0 if self.soft_cap else self.scale,
            out=products,
        )
        if self.sinks is not None and scores is not None:
            # The softmax has applied the causal mask and the window: the keys that they hide have no weight.
            log_totals = scores.masked_fill_(weights == 0, -torch.inf).logsumexp(-1, keepdim=True)
            weights *= (log_totals - self.sinks[:, None, None]).sigmoid()
        return weights

    def _products(self, queries: torch.Tensor, keys: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        products = queries @ keys.mT
        if self.positions is not None:
            products += self.positions.products(queries, keys, torch.arange(keys.shape[2], device=keys.device) - slots)
        return products

    def _scale_and_cap(self, products: torch.Tensor) -> torch.Tensor:
        """Apply the scale and then any soft cap, in place."""
        if not self.soft_cap:
            return products.mul_(self.scale)
        return products.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap)
