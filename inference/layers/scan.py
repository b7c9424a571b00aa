"""A Gated DeltaNet or Mamba-2 mixer, with its groups of heads split over the ranks."""

from dataclasses import replace

import torch

from ..cache.layout import ModelStates
from ..ops.plan.conv import Filters, ShortConvOp
from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..ops.plan.scan import GatedNormOp, ScanOp, ScanWeights
from ..runtime.target import Target
from ..spec import ScanSpec
from ..weights.entries import share_scan
from ..weights.source import take_runs
from ..weights.store import WeightStore
from .arena import Arena
from .op import SublayerOp
from .row_parallel import RowParallelLinear


class Scan(SublayerOp):
    def __init__(
        self, spec: ScanSpec, name: str, layer: int, states: ModelStates, store: WeightStore, target: Target
    ) -> None:
        super().__init__()
        shape, rows = share_scan(spec.shape, store.ranks)
        self._shape, self._epsilon = shape, spec.norm.epsilon
        self._conv_offset = states.add(layer, replace(spec, shape=shape).state)
        self._scan_offset = self._conv_offset + spec.taps * shape.channels

        channels, groups = [rows[part] for part in shape.convolved_parts], store.ranks.shard_range(spec.shape.key_heads)
        weights, bias = store.tensors[f"{name}.filters.weight"], store.tensors.get(f"{name}.filters.bias")
        self._filters = Filters(
            take_runs(weights, channels)[:, 0].T.contiguous(),
            None if bias is None else take_runs(bias, channels),
            silu=True,
        )

        def own_groups(part: str) -> torch.Tensor:
            return store.tensors[f"{name}.{part}.weight"].view(spec.shape.key_heads, -1)[groups.start : groups.stop]

        self._weights = ScanWeights(
            own_groups("log_decay_rates").flatten().exp(),
            own_groups("time_step_biases").flatten(),
            None if spec.skips is None else own_groups("skips").flatten(),
        )
        shares_gain = shape.delta_rule
        self._gain = store.tensors[f"{name}.norm.weight"].repeat(shape.heads, 1) if shares_gain else own_groups("norm")

        self.project, self.out = store.matrices[f"{name}.project"], RowParallelLinear(f"{name}.out", store, target)
        self.linear, self.conv = LinearOp(target), ShortConvOp(target)
        self.scan, self.gated_norm = ScanOp(target), GatedNormOp(target)
        # These take the memory of attention's and the MLP's buffers.
        self._projected, self._qkv = ("qkv", shape.projected_width), ("inner", shape.channels)
        self._result = "context", shape.inner_width
        self.scratch = [self._projected, self._qkv, self._result]

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        step, projected, qkv = arena.step, arena[self._projected], arena[self._qkv]
        self.linear(x, self.project, projected, step=step, norm=norm)
        self.conv(step, projected, self._filters, self._conv_offset, qkv)
        self.scan(step, self._shape, qkv, projected, self._weights, self._scan_offset, arena[self._result])

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        result = arena[self._result]
        self.gated_norm(arena.step, self._shape, result, arena[self._projected], self._gain, self._epsilon)
        self.out(arena.step, result, residual, out)
