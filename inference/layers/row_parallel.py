"""The projection that ends a sublayer, and sums the ranks' parts."""

import torch
from torch import nn

from ..batching.step import Step
from ..ops.plan.collectives import all_reduce
from ..ops.plan.linear import LinearOp
from ..runtime.target import Target
from ..weights.store import WeightStore


class RowParallelLinear(nn.Module):
    """A linear layer split by its inputs. The first rank alone adds the bias and the residual; one all-reduce sums."""

    def __init__(self, name: str, store: WeightStore, target: Target) -> None:
        super().__init__()
        self.weight, self.ranks, self.linear = store.matrices[name], store.ranks, LinearOp(target)

    def forward(self, step: Step, x: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        self.linear(x, self.weight, out, step=step, residual=None if self.ranks.rank else residual)
        all_reduce(self.ranks, step, out)
