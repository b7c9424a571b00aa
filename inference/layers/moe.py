"""A mixture of experts. Every rank routes every token, and holds a part of each expert's inner width."""

import torch
from torch import nn

from ..ops.plan.collectives import all_reduce
from ..ops.plan.linear import LinearOp
from ..ops.plan.moe import CombineOp, Experts, GroupedLinearOp, RouteOp, Routing
from ..ops.plan.norm import Norm
from ..runtime.target import Target
from ..spec import MoeSpec
from ..weights.entries import sublayer_name
from ..weights.store import WeightStore
from .arena import Arena


class Moe(nn.Module):
    def __init__(self, spec: MoeSpec, layer: int, store: WeightStore, target: Target) -> None:
        super().__init__()
        name, self.spec, self._ranks = sublayer_name(layer, spec), spec, store.ranks
        self.linear, self.grouped_linear = LinearOp(target), GroupedLinearOp(target)
        self.route, self.combine = RouteOp(target), CombineOp(target)
        self.router, up, down = (store.matrices[f"{name}.{part}"] for part in ("router", "up", "down"))
        self.up = Experts(up, spec.experts, down.inputs, self.linear)
        self.down = Experts(down, spec.experts, up.inputs, self.linear)
        self.scratch = [
            ("router", self.router.outputs),
            ("routing", Routing.row_size(spec.experts, spec.active)),
            ("inner", spec.active * self.up.outputs),
            ("results", spec.active * self.down.outputs),
        ]
        if spec.shared is not None:
            self.shared_up, self.shared_down = (store.matrices[f"{name}.shared.{part}"] for part in ("up", "down"))
            self.scratch += [("inner", self.shared_up.outputs), ("shared", self.shared_down.outputs)]

    def forward(
        self, arena: Arena, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        spec, step = self.spec, arena.step
        logits, memory, inner, results, *for_shared = (arena[buffer] for buffer in self.scratch)
        routing = Routing.within(memory, spec.experts, spec.active)
        inner, results = inner.view(-1, self.up.outputs), results.view(-1, self.down.outputs)

        self.linear(x, self.router, logits, step=step, norm=norm)
        self.route(step, logits, routing, spec.normalize)
        self.grouped_linear(x, self.up, routing, inner, from_tokens=True, norm=norm, activation=spec.expert.activation)
        self.grouped_linear(inner, self.down, routing, results, from_tokens=False)
        shared = None
        if spec.shared is not None:
            inner, result = for_shared
            self.linear(x, self.shared_up, inner, step=step, norm=norm, activation=spec.shared.activation)
            self.linear(inner, self.shared_down, result, step=step)
            shared = result, logits
        self.combine(step, results, routing, shared, None if self._ranks.rank else residual, out)
        all_reduce(self._ranks, step, out)
