"""The feed-forward network, with its inner width split over the ranks."""

import torch

from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..runtime.target import Target
from ..spec import MlpSpec
from ..weights.store import WeightStore
from .arena import Arena
from .op import SublayerOp
from .row_parallel import RowParallelLinear


class Mlp(SublayerOp):
    def __init__(self, spec: MlpSpec, name: str, store: WeightStore, target: Target) -> None:
        super().__init__()
        self.activation, self.linear = spec.activation, LinearOp(target)
        self.up, self.down = store.matrices[f"{name}.up"], RowParallelLinear(f"{name}.down", store, target)
        self._inner = "inner", self.up.outputs
        self.scratch = [self._inner]

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        self.linear(x, self.up, arena[self._inner], step=arena.step, norm=norm, activation=self.activation)

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        self.down(arena.step, arena[self._inner], residual, out)
