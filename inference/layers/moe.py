"""A mixture of experts. Every rank routes every token, and holds a part of each expert's inner width."""

from dataclasses import replace

import torch

from ..batching.step import Step
from ..ops.plan.collectives import all_reduce
from ..ops.plan.linear import LinearOp
from ..ops.plan.moe import CombineOp, Experts, GroupedLinearOp, RouteOp, Routing, RoutingRule
from ..ops.plan.norm import Norm
from ..ops.plan.residual import ResidualOp
from ..runtime.target import Target
from ..spec import MoeSpec
from ..spec.mlp import BranchNorms
from ..weights.entries import Entry
from ..weights.entries.mlp import expert_entries
from ..weights.packed import PackedWeight
from ..weights.source import take_runs
from ..weights.store import WeightStore
from .arena import Arena
from .op import SublayerOp


class Moe(SublayerOp):
    def __init__(self, spec: MoeSpec, name: str, store: WeightStore, target: Target) -> None:
        super().__init__()
        self.spec, self._ranks, own = spec, store.ranks, store.part(f"{name}.")
        self.linear, self.grouped_linear = LinearOp(target), GroupedLinearOp(target)
        self.route, self.combine = RouteOp(target), CombineOp(target)
        self._matrices, self._rule = own.matrices, _routing_rule(spec, own)
        self._norms = None if spec.norms is None else _BranchNorms(spec.norms, own, target)
        router, entries = own.matrices["router"], expert_entries(spec, own.matrices["up"].inputs, store.ranks)
        up, down = (_with_biases(entry, own) for entry in entries)
        self.up = Experts(up, spec.experts, down.inputs, self.linear)
        self.down = Experts(down, spec.experts, up.inputs, self.linear)
        self._logits = "router", router.outputs
        self._routing = "routing", Routing.row_size(spec.experts, spec.active)
        self._inner = "inner", spec.active * self.up.outputs
        self._results = "results", spec.active * self.down.outputs
        self.scratch = [self._logits, self._routing, self._inner, self._results]
        if spec.shared is not None:
            self._shared_inner, self._shared = ("inner", own.matrices["shared.up"].outputs), ("shared", router.inputs)
            self.scratch += [self._shared_inner, self._shared]
        if spec.latent is not None or spec.norms is not None:
            self._routed = "routed", self.down.outputs  # The experts' sum, and before that their latent input.
            self.scratch.append(self._routed)

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        spec, step, routing, logits = self.spec, arena.step, self._routing_in(arena), arena[self._logits]
        router_norm, experts_norm = (norm, norm) if self._norms is None else self._norms.before
        self.linear(x, self._matrices["router"], logits, step=step, norm=router_norm)
        self.route(step, logits, routing, self._rule)
        tokens, inner = x, arena[self._inner].view(-1, self.up.outputs)
        if spec.latent is not None:
            tokens, experts_norm = arena[self._routed], None
            self.linear(x, self._matrices["latent_in"], tokens, step=step, norm=norm)
        activation = spec.swiglu or spec.expert.activation
        self.grouped_linear(tokens, self.up, routing, inner, from_tokens=True, norm=experts_norm, activation=activation)
        self.grouped_linear(inner, self.down, routing, self._results_in(arena), from_tokens=False)
        if spec.shared is not None:
            inner, activation = arena[self._shared_inner], spec.shared.activation
            self.linear(x, self._matrices["shared.up"], inner, step=step, norm=norm, activation=activation)

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        spec, step, results, routing = self.spec, arena.step, self._results_in(arena), self._routing_in(arena)
        if self._norms is not None:
            shared, routed = self._shared_result(arena, None), arena[self._routed]
            self.combine(step, results, routing, None, None, routed)
            for branch in shared, routed:  # A norm needs the sum over the ranks.
                all_reduce(self._ranks, step, branch)
            self._norms.add(step, shared, routed, residual, out)
            return
        residual, gated = None if self._ranks.rank else residual, None
        if spec.has_shared_gate:
            gated = self._shared_result(arena, None), arena[self._logits]
        elif spec.shared is not None:
            residual = self._shared_result(arena, residual)
        if spec.latent is None:
            self.combine(step, results, routing, gated, residual, out)
        else:
            self.combine(step, results, routing, None, None, arena[self._routed])
            self.linear(arena[self._routed], self._matrices["latent_out"], out, step=step, residual=residual)
        all_reduce(self._ranks, step, out)

    def _shared_result(self, arena: Arena, residual: torch.Tensor | None) -> torch.Tensor:
        """Compute this rank's part of the shared expert's result, plus `residual`."""
        inner, out = arena[self._shared_inner], arena[self._shared]
        self.linear(inner, self._matrices["shared.down"], out, step=arena.step, residual=residual)
        return out

    def _routing_in(self, arena: Arena) -> Routing:
        return Routing.within(arena[self._routing], self.spec.experts, self.spec.active)

    def _results_in(self, arena: Arena) -> torch.Tensor:
        return arena[self._results].view(-1, self.down.outputs)


def _with_biases(entry: Entry, store: WeightStore) -> PackedWeight:
    """Return the experts' matrix with this rank's part of their biases, which the store has as the checkpoint does."""
    weight, biases = store.matrices[entry.name], store.tensors.get(f"{entry.name}_bias.weight")
    if biases is None or (entry.columns is not None and store.ranks.rank):
        return weight
    return weight.with_bias(take_runs(take_runs(biases.flatten(), entry.ref.order), entry.rows))


def _routing_rule(spec: MoeSpec, store: WeightStore) -> RoutingRule:
    rule = RoutingRule(spec.normalize, spec.scale, store.tensors.get("expert_scales.weight"))
    if (sigmoid := spec.sigmoid) is None:
        return rule
    bias, groups, active_groups = store.tensors.get("selection_bias.weight"), sigmoid.groups, sigmoid.active_groups
    return replace(
        rule, sigmoid=True, selection_bias=bias, groups=groups, active_groups=active_groups, epsilon=sigmoid.epsilon
    )


class _BranchNorms:
    def __init__(self, spec: BranchNorms, store: WeightStore, target: Target) -> None:
        def stored(name: str) -> Norm:
            return Norm.stored(name, getattr(spec, name), store)

        router = stored("before_router")
        assert router.gain is not None
        self.before = replace(router, gain=router.gain * spec.router_scale), stored("before_experts")
        """The norms of the router's input and of the experts'."""
        self._after_experts, self._after_shared = stored("after_experts"), stored("after_shared")
        self._add = ResidualOp(target)

    def add(
        self, step: Step, shared: torch.Tensor, routed: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Write the sum of the normed branches and the residual to `out`."""
        self._add(step, shared, residual, out, self._after_shared, 1.0)
        self._add(step, routed, out, out, self._after_experts, 1.0)
