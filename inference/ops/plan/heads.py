"""One rank's attention heads, and the rules by which their queries see and score keys.

The rules are written once for torch, here, and once for the kernels, in csrc/inference/params/attention.h.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...runtime.step import DenseMask, Integers, Step, Table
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

    def split(self, qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """`[n, qkv_width]` as queries, keys and values, each `[n, heads, size]`."""
        return qkv.unflatten(1, (-1, self.size)).split([self.queries, self.kv, self.kv], 1)

    def per_query(self, cached: torch.Tensor) -> torch.Tensor:
        """`[B, kv, K, size]` as `[B, queries, K, size]`."""
        repeated = cached if self.group == 1 else cached.repeat_interleave(self.group, 1)
        return repeated[:, self.group_offset : self.group_offset + self.queries]

    def kernel_fields(self, step: Step, layer: int, qkv: torch.Tensor) -> dict[str, Any]:
        """Those that both of attention's kernels take."""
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
class AttentionRules:
    """A score is `scale * q . k + slopes[h] * (key slot - query slot)`; a `window` above 0 limits the keys."""

    scale: float
    slopes: torch.Tensor | None = None
    """ALiBi's, for this rank's heads."""
    window: int = 0

    @property
    def has_bias(self) -> bool:
        return self.slopes is not None

    @property
    def mask_key(self) -> tuple[Any, ...]:
        """Layers with equal heads and an equal key have the same masks in a step."""
        return self.window, self.has_bias

    def visible_keys(self, table: Table) -> tuple[Integers, Integers]:
        """Each token attends to the slots from its first to before its last."""
        first = np.maximum(table["first"], table["slot"] + 1 - self.window) if self.window else table["first"]
        return first, table["last"]

    def mask(self, keys: torch.Tensor, first: torch.Tensor, last: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        """For SDPA, from the `[K]` keys' slots and each query's range and slot, `[B, 1, Q, 1]`. It is boolean, or
        additive if there is a bias."""
        seen = (keys >= first) & (keys < last)
        return seen if self.slopes is None else torch.where(seen, self.slopes[:, None, None] * (keys - own), -torch.inf)

    def dense_weights(
        self, softmax: SoftmaxOp, products: torch.Tensor, dense: DenseMask, bias: torch.Tensor
    ) -> torch.Tensor:
        """From all `[B, heads, Q, K]` products to the attention weights, in place. `bias` is these heads' mask."""
        alibi = None
        if self.slopes is not None:
            alibi = (self.slopes[:, None] * dense.key_positions[:, None]).view(-1, 1, products.shape[-1])
        return softmax(
            products,
            bias,
            alibi,
            triangular=dense.causal,
            local_attention=dense.windowed and self.window > 0,
            window_size=max(self.window, 1),
            layer_scale=self.scale,
            out=products,
        )
