"""The feed-forward network, with its inner width split over the ranks."""

import torch
from torch import nn

from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..runtime.target import Target
from ..spec import MlpSpec
from ..weights.entries import sublayer_name
from ..weights.store import WeightStore
from .arena import Arena
from .row_parallel import RowParallelLinear


class Mlp(nn.Module):
    def __init__(self, spec: MlpSpec, layer: int, store: WeightStore, target: Target) -> None:
        super().__init__()
        name = sublayer_name(layer, spec)
        self.activation, self.linear = spec.activation, LinearOp(target)
        self.up, self.down = store.matrices[f"{name}.up"], RowParallelLinear(f"{name}.down", store, target)
        self._inner = "inner", self.up.outputs
        self.scratch = [self._inner]

    def forward(
        self, arena: Arena, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        inner = arena[self._inner]
        self.linear(x, self.up, inner, step=arena.step, norm=norm, activation=self.activation)
        self.down(arena.step, inner, residual, out)
