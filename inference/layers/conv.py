"""A gated short convolution, with its channels split over the ranks."""

from dataclasses import replace

import torch

from ..cache.layout import ModelStates
from ..ops.plan.conv import Filters, ShortConvOp
from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..runtime.target import Target
from ..spec import ShortConvSpec
from ..weights.store import WeightStore
from .arena import Arena
from .op import SublayerOp
from .row_parallel import RowParallelLinear


class ShortConv(SublayerOp):
    def __init__(
        self, spec: ShortConvSpec, name: str, layer: int, states: ModelStates, store: WeightStore, target: Target
    ) -> None:
        super().__init__()
        channels = store.ranks.shard_range(spec.channels)
        self._state_offset = states.add(layer, replace(spec, channels=len(channels)).state)
        weights = store.tensors[f"{name}.filters.weight"][channels.start : channels.stop, 0]
        self._filters = Filters(weights.T.contiguous(), gated=True)
        self.project, self.out = store.matrices[f"{name}.project"], RowParallelLinear(f"{name}.out", store, target)
        self.linear, self.conv = LinearOp(target), ShortConvOp(target)
        self._inputs, self._result = ("qkv", 3 * len(channels)), ("context", len(channels))  # Attention's memory.
        self.scratch = [self._inputs, self._result]

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        self.linear(x, self.project, arena[self._inputs], step=arena.step, norm=norm)
        self.conv(arena.step, arena[self._inputs], self._filters, self._state_offset, arena[self._result])

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        self.out(arena.step, arena[self._result], residual, out)
