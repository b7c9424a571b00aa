"""The conformer's convolution module, with its channels split over the ranks."""

import torch

from ..ops.plan.audio import GluConvOp
from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..runtime.target import Target
from ..spec import BatchNormSpec, ConformerConvSpec
from ..weights.store import WeightStore
from .arena import Arena
from .op import SublayerOp
from .row_parallel import RowParallelLinear


def batch_norm_terms(name: str, spec: BatchNormSpec, store: WeightStore) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each channel's factor and offset."""
    gain, mean, variance = (store.tensors[f"{name}{part}.weight"] for part in ("", ".mean", ".variance"))
    factor = gain * (variance + spec.epsilon).rsqrt()
    return factor, store.tensors[f"{name}.bias"] - mean * factor


class ConformerConv(SublayerOp):
    def __init__(self, spec: ConformerConvSpec, name: str, store: WeightStore, target: Target) -> None:
        super().__init__()
        channels = store.ranks.shard_range(spec.channels)
        own, (factor, offset) = slice(channels.start, channels.stop), batch_norm_terms(f"{name}.norm", spec.norm, store)
        self._weights = (store.tensors[f"{name}.filters.weight"][:, 0].T * factor)[:, own].contiguous()
        self._bias = (store.tensors.get(f"{name}.filters.bias", 0) * factor + offset)[own]
        self.project, self.out = store.matrices[f"{name}.project"], RowParallelLinear(f"{name}.out", store, target)
        self.activation, self.linear, self.conv = spec.activation, LinearOp(target), GluConvOp(target)
        self._inputs, self._result = ("qkv", 2 * len(channels)), ("context", len(channels))  # Attention's memory.
        self.scratch = [self._inputs, self._result]

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        self.linear(x, self.project, arena[self._inputs], step=arena.step, norm=norm)
        self.conv(arena.step, arena[self._inputs], self._weights, self._bias, self.activation, arena[self._result])

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        self.out(arena.step, arena[self._result], residual, out)
