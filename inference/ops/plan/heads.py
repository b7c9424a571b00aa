"""One rank's attention heads, and the rules by which their queries see and score keys.

The rules are written once for torch, here, and once for the kernels, in csrc/inference/params/attention.h.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...batching.step import DenseMask, Integers, Step
from ...runtime.abi import LEVEL_BIASES, Table
from ..softmax import SoftmaxOp


@dataclass(frozen=True)
class Heads:
    """Query head `h` reads KV head `(h + group_offset) // group`."""

    queries: int
    kv: int
    size: int
    group: int
    group_offset: int = 0

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.kv) * self.size

    def queries_of(self, qkv: torch.Tensor) -> torch.Tensor:
        """`[n, queries, size]`, from the start of each row."""
        return qkv[:, : self.queries * self.size].unflatten(1, (-1, self.size))

    def per_query(self, cached: torch.Tensor) -> torch.Tensor:
        """`[B, kv, K, size]` as `[B, queries, K, size]`."""
        repeated = cached if self.group == 1 else cached.repeat_interleave(self.group, 1)
        return repeated[:, self.group_offset : self.group_offset + self.queries]

    def kernel_fields(self, step: Step, layer: int, qkv: torch.Tensor) -> dict[str, Any]:
        """Those that attention's kernels share."""
        return {
            "step": step.header,
            "tokens": step.tokens,
            "cache": step.cache_layers[layer],
            "rows": len(qkv),
            "heads": self.queries,
            "kv_heads": self.kv,
            "head_size": self.size,
            "qkv": qkv,
        }


@dataclass(frozen=True)
class DistanceBiases:
    """A learned score for each of this rank's heads and each distance."""

    name: str
    """Layers with the same name have the same values."""
    values: torch.Tensor
    """As the kernels read them: fp32 `[heads, 2 * reach + 1]`, from the distance `reach` down; level at the ends."""

    @classmethod
    def of(cls, name: str, by_distance: torch.Tensor) -> "DistanceBiases":
        """From `[heads, 2 * n + 1]`, for the distances from -n to n."""
        return cls(name, F.pad(by_distance.flip(1), (LEVEL_BIASES, LEVEL_BIASES), mode="replicate").contiguous())

    @property
    def reach(self) -> int:
        return self.values.shape[1] // 2

    def at(self, distances: torch.Tensor) -> torch.Tensor:
        """From `[B, 1, Q, K]` to `[B, heads, Q, K]`."""
        return self.values[:, (self.reach - distances[:, 0]).clamp(0, 2 * self.reach)].transpose(0, 1)


@dataclass(frozen=True)
class AttentionRules:
    """With d the key's slot less the query's, a score is `soft_capped(scale * q . k) + biases[h, d] + slopes[h] * d`.
    A `window` above 0 limits the keys."""

    scale: float
    slopes: torch.Tensor | None = None
    """ALiBi's, for this rank's heads."""
    window: int = 0
    biases: DistanceBiases | None = None
    soft_cap: float = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether a score is just the scaled product."""
        return self.slopes is None and self.biases is None and not self.soft_cap

    @property
    def mask_key(self) -> tuple[Any, ...]:
        """Layers with equal heads and an equal key have the same masks in a step."""
        return self.window, self.slopes is None, self.biases and self.biases.name, self.is_plain

    def kernel_fields(self) -> dict[str, Any]:
        biases, reach = (None, 0) if self.biases is None else (self.biases.values, self.biases.reach)
        return vars(self) | {"biases": biases, "reach": reach}

    def visible_keys(self, table: Table, two_sided: bool) -> tuple[Integers, Integers]:
        """Each token attends to the slots from its first to before its last."""
        first, last, slot = table["first"], table["last"], table["slot"]
        if self.window and two_sided:
            return np.maximum(first, slot - self.window), np.minimum(last, slot + self.window + 1)
        return np.maximum(first, slot + 1 - self.window) if self.window else first, last

    def mask(self, keys: torch.Tensor, first: torch.Tensor, last: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        """For SDPA, from the `[K]` keys' slots and each query's range and slot, `[B, 1, Q, 1]`. It is boolean if the
        rules are plain, and else additive."""
        seen = (keys >= first) & (keys < last)
        if self.is_plain:
            return seen
        bias = keys.new_zeros((), dtype=torch.float32) if self.biases is None else self.biases.at(keys - own)
        if self.slopes is not None:
            bias = bias + self.slopes[:, None, None] * (keys - own)
        return torch.where(seen, bias, -torch.inf)

    def attend_capped(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """In SDPA's place, which has no soft cap. All are `[B, heads, length, size]`, and the result is fp32."""
        assert mask is not None
        weights = self._capped(queries.float() @ keys.float().mT).add_(mask).softmax(-1)
        return weights.masked_fill_(mask.isneginf(), 0) @ values.float()  # A query that sees no key gets zeros.

    def dense_weights(
        self, softmax: SoftmaxOp, products: torch.Tensor, dense: DenseMask, bias: torch.Tensor, two_sided: bool
    ) -> torch.Tensor:
        """From all `[B, heads, Q, K]` products to the attention weights, in place. `bias` is these heads' mask."""
        alibi, (queries, keys), windowed = None, products.shape[-2:], dense.windowed and self.window > 0
        if self.slopes is not None:
            alibi = (self.slopes[:, None] * dense.key_positions[:, None]).view(-1, 1, keys)
        if self.biases is not None or (windowed and two_sided):
            slots = torch.arange(keys, device=products.device)
            distances = (slots - slots[keys - queries :, None])[None, None]
            if self.biases is not None:
                bias = bias + self.biases.at(distances)
            if windowed and two_sided:
                bias = torch.where(distances.abs() <= self.window, bias, -torch.inf)
        return softmax(
            self._capped(products) if self.soft_cap else products,
            bias,
            alibi,
            triangular=dense.causal,
            local_attention=windowed and not two_sided,
            window_size=max(self.window, 1),
            layer_scale=1.0 if self.soft_cap else self.scale,
            out=products,
        )

    def _capped(self, products: torch.Tensor) -> torch.Tensor:
        """Scaled too, in place."""
        return products.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap)
