"""Matrices with a row for each token, as the stock model's modules see them: a mapped table, and a token embedding or
an LM head whose rows are split over the ranks."""

from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from ..distributed.ranks import Ranks
from ..ops.plan.linear import LinearOp
from ..ops.plan.projection import Projection
from ..runtime.target import Target
from ..system import budget, huge_pages
from ..weights.layout import Layout
from ..weights.packed import PackedWeight
from ..weights.precision import BY_DTYPE


def whole_projection(shard: PackedWeight, op: LinearOp, ranks: Ranks, vocabulary: int) -> "Projection | Gathered":
    return Projection(shard, op) if ranks.size == 1 else Gathered(Projection(shard, op), ranks, vocabulary)


class MappedProjection(Projection):
    """A view of a mapped table. Its rows are not padded as the linear kernels need, so torch multiplies it."""

    def __init__(self, table: Tensor, target: Target) -> None:
        weight = PackedWeight(BY_DTYPE[table.dtype], Layout(len(table), table.shape[1], False, False), table, {})
        super().__init__(weight, LinearOp(replace(target, flags=target.flags.without_kernels())))


class Gathered:
    """A sharded matrix with the interface of a `Projection` of all its rows. Every rank must make each call."""

    def __init__(self, shard: Projection, ranks: Ranks, vocabulary: int) -> None:
        self._shard, self._ranks, self._own = shard, ranks, ranks.shard_range(vocabulary)
        self.inputs, self.outputs, self.device = shard.inputs, vocabulary, shard.device

    def __call__(self, x: Tensor, dtype: torch.dtype, bias: Tensor | None = None, packed_bias: bool = False) -> Tensor:
        with self._ranks.call():
            part = self._shard(x, dtype, None if bias is None else bias[self._own.start : self._own.stop], packed_bias)
            count = part.shape[:-1].numel()
            budget.require(count * self.outputs * dtype.itemsize, self.device, f"{count:,} x {self.outputs:,} logits")
            result = huge_pages.empty((*part.shape[:-1], self.outputs), dtype, self.device)
            self._ranks.agree("dtype of the LM head", str(dtype))
            self._ranks.agree_within_rounding("input of the LM head", x)
            self._ranks.all_gather(part, result)
            return result

    def call(self) -> AbstractContextManager[None]:
        """Return a context for checks of an input, so that a check that fails on one rank fails on all."""
        return self._ranks.call()

    def gather(self, rows: Tensor) -> Tensor:
        with self._ranks.call():
            local = rows - self._own.start
            held = (local >= 0) & (local < len(self._own))
            result = torch.zeros(len(rows), self.inputs, dtype=torch.float32, device=self.device)
            result[held] = self._shard.gather(local[held])
            self._ranks.agree("input of the embedding", rows.numpy(force=True).tobytes(), self.inputs)
            self._ranks.all_reduce(result)
            return result

    def unpack(self, dtype: torch.dtype) -> Tensor:
        return self.gather(torch.arange(self.outputs, device=self.device)).to(dtype)
