"""A mixture of experts. Every rank routes every token, and holds a part of each expert's inner width."""

import torch

from ..ops.plan.collectives import all_reduce
from ..ops.plan.linear import LinearOp
from ..ops.plan.moe import CombineOp, Experts, GroupedLinearOp, RouteOp, Routing
from ..ops.plan.norm import Norm
from ..runtime.target import Target
from ..spec import MoeSpec
from ..weights.store import WeightStore
from .arena import Arena
from .op import SublayerOp


class Moe(SublayerOp):
    def __init__(self, spec: MoeSpec, name: str, store: WeightStore, target: Target) -> None:
        super().__init__()
        self.spec, self._ranks = spec, store.ranks
        self.linear, self.grouped_linear = LinearOp(target), GroupedLinearOp(target)
        self.route, self.combine = RouteOp(target), CombineOp(target)
        self.router, up, down = (store.matrices[f"{name}.{part}"] for part in ("router", "up", "down"))
        self.up = Experts(up, spec.experts, down.inputs, self.linear)
        self.down = Experts(down, spec.experts, up.inputs, self.linear)
        self._logits, self._routing = (
            ("router", self.router.outputs),
            ("routing", Routing.row_size(spec.experts, spec.active)),
        )
        self._inner, self._results = (
            ("inner", spec.active * self.up.outputs),
            ("results", spec.active * self.down.outputs),
        )
        self.scratch = [self._logits, self._routing, self._inner, self._results]
        if spec.shared is not None:
            self.shared_up, self.shared_down = (store.matrices[f"{name}.shared.{part}"] for part in ("up", "down"))
            self._shared_inner, self._shared = ("inner", self.shared_up.outputs), ("shared", self.shared_down.outputs)
            self.scratch += [self._shared_inner, self._shared]

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        spec, step, routing = self.spec, arena.step, self._routing_in(arena)
        inner = arena[self._inner].view(-1, self.up.outputs)
        self.linear(x, self.router, arena[self._logits], step=step, norm=norm)
        self.route(step, arena[self._logits], routing, spec.normalize)
        self.grouped_linear(x, self.up, routing, inner, from_tokens=True, norm=norm, activation=spec.expert.activation)
        self.grouped_linear(inner, self.down, routing, self._results_in(arena), from_tokens=False)
        if spec.shared is not None:
            inner = arena[self._shared_inner]
            self.linear(x, self.shared_up, inner, step=step, norm=norm, activation=spec.shared.activation)
            self.linear(inner, self.shared_down, arena[self._shared], step=step)

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        shared = None if self.spec.shared is None else (arena[self._shared], arena[self._logits])
        residual = None if self._ranks.rank else residual
        self.combine(arena.step, self._results_in(arena), self._routing_in(arena), shared, residual, out)
        all_reduce(self._ranks, arena.step, out)

    def _routing_in(self, arena: Arena) -> Routing:
        return Routing.within(arena[self._routing], self.spec.experts, self.spec.active)

    def _results_in(self, arena: Arena) -> torch.Tensor:
        return arena[self._results].view(-1, self.down.outputs)
