"""A mixture of experts: the routing, each expert's product on its own tokens, and the weighted sum.

A pair is a token and one of its experts. The counts stay in the kernels' memory, so one plan serves every routing.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ...batching.step import Step
from ...cached import cached_property
from ...config import Activation
from ...runtime.plan import submit_python
from ...spec.mlp import ClampedSwiglu
from ...weights.packed import PackedWeight
from . import gpu_product
from .activations import activate
from .base import PlanOp, check_rows
from .linear import LinearOp, product_fields
from .norm import Norm
from .projection import Projection


@dataclass(frozen=True)
class Routing:
    """The router's results, as in params/moe.h. `weights` is fp32, and the other tensors are int32."""

    weights: Tensor
    chosen: Tensor
    places: Tensor
    sources: Tensor
    offsets: Tensor

    @staticmethod
    def row_size(experts: int, active: int) -> int:
        """Return the number of 32-bit words to reserve per token, which is enough even for a single token."""
        return 4 * active + experts + 1

    @classmethod
    def within(cls, memory: Tensor, experts: int, active: int) -> "Routing":
        """Build a `Routing` from views of an fp32 `[tokens, row_size]` buffer."""
        check_rows(memory.device, len(memory), memory=(memory, cls.row_size(experts, active)))
        pairs = len(memory) * active
        weights, *rest = memory.view(-1)[: 4 * pairs + experts + 1].split([pairs] * 4 + [experts + 1])
        chosen, places, sources, offsets = (part.view(torch.int32) for part in rest)
        return cls(weights.view(-1, active), chosen.view(-1, active), places.view(-1, active), sources, offsets)

    @property
    def experts(self) -> int:
        return len(self.offsets) - 1

    @property
    def active(self) -> int:
        return self.weights.shape[1]


@dataclass(frozen=True)
class RoutingRule:
    """How logits become a token's experts and their weights. params/moe.h explains the fields."""

    normalize: bool = False
    scale: float = 1.0
    expert_scales: Tensor | None = None
    sigmoid: bool = False
    selection_bias: Tensor | None = None
    groups: int = 1
    active_groups: int = 1
    epsilon: float = 0.0


class RouteOp(PlanOp):
    name = "moe"

    def forward(self, step: Step, logits: Tensor, routing: Routing, rule: RoutingRule) -> None:
        """Fill `routing` from the first `experts` columns of `logits`, which may be overwritten."""
        width = max(logits.shape[1], routing.experts)
        check_rows(step.tokens.device, len(step.tokens), logits=(logits, width), to=(routing.weights, routing.active))
        if self._backend(logits.device) == "torch":
            submit_python(lambda: _route(logits[: step.count, : routing.experts], routing, rule))
            return
        sizes = {"rows": len(logits), "width": width, "experts": routing.experts, "active": routing.active}
        fields = {"step": step.header, "logits": logits, **sizes, **vars(rule), **vars(routing)}
        self._launch("route", torch.float32, logits.device, **fields)


def _best(scores: Tensor, count: int) -> Tensor:
    """Return the indices of each row's `count` largest scores. Unlike in `topk`, a tie goes to the lowest index."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def _choose_experts(logits: Tensor, active: int, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, both as `[tokens, active]`."""
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(1)
    biased = scores if rule.selection_bias is None else scores + rule.selection_bias
    if rule.active_groups < rule.groups:
        grouped = biased.unflatten(1, (rule.groups, -1))
        dropped = _best(grouped.topk(2).values.sum(2), rule.groups)[:, rule.active_groups :, None]
        biased = grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = _best(biased, active)
    weights = scores.gather(1, chosen)
    if rule.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + rule.epsilon)
    return chosen, weights * rule.scale * (1 if rule.expert_scales is None else rule.expert_scales[chosen])


def _route(logits: Tensor, routing: Routing, rule: RoutingRule) -> None:
    count, active = len(logits), routing.active
    chosen, weights = _choose_experts(logits, active, rule)
    order = chosen.flatten().argsort(stable=True)
    routing.weights[:count] = weights
    routing.chosen[:count] = chosen
    routing.places[:count] = order.argsort().view(count, active)
    routing.sources[: len(order)] = order // active
    routing.offsets[:] = (chosen.flatten() + 1).bincount(minlength=routing.experts + 1).cumsum(0)


@dataclass(frozen=True)
class Experts:
    """`count` expert matrices with `outputs` outputs each, evenly spaced within `weight` (see weights/entries/)."""

    weight: PackedWeight
    count: int
    outputs: int
    op: LinearOp

    @property
    def stride(self) -> int:
        return self.weight.outputs // self.count

    @cached_property
    def projections(self) -> list[Projection]:
        """One `Projection` per expert. A gated expert has its gate rows first, then its up rows."""
        halves = range(0, self.weight.layout.rows, self.weight.outputs)
        rows = torch.tensor([half + row for half in halves for row in range(self.outputs)], device="cpu")
        starts = range(0, self.weight.outputs, self.stride)
        return [Projection(self.weight, self.op, len(rows), partial(rows.add, start)) for start in starts]


class GroupedLinearOp(PlanOp):
    name = "linear"

    def forward(
        self,
        x: Tensor,
        experts: Experts,
        routing: Routing,
        out: Tensor,
        *,
        from_tokens: bool,
        norm: Norm | None = None,
        activation: Activation | ClampedSwiglu = "none",
    ) -> None:
        """Compute `out = activation(norm(x) W' + bias)`, with one row per sorted pair and that pair's expert as W. `x`
        also has one row per pair or, with `from_tokens`, one per token."""
        weight, tokens, pairs = experts.weight, len(routing.weights), len(routing.sources)
        check_rows(weight.data.device, tokens if from_tokens else pairs, x=(x, weight.inputs))
        check_rows(x.device, pairs, out=(out, experts.outputs))
        if routing.experts != experts.count or experts.outputs > experts.stride:
            raise ValueError(f"The routing is for {routing.experts} experts, and the matrix does not hold them")
        if "mean" in weight.parts:
            raise ValueError("The experts' matrix must not be mean-centered")
        backend_name, sources = self._backend(x.device), routing.sources if from_tokens else None
        method = (
            gpu_product.experts_method(weight.format, tokens, pairs / experts.count) if backend_name == "cuda" else None
        )
        if backend_name == "torch" or method == "cublas":
            submit_python(partial(_loop_over_experts, x, experts, routing.offsets, sources, out, norm, activation))
            return
        fields = product_fields(weight, norm, activation) | {"step": None, "residual": None}
        fields |= {"rows": pairs, "outputs": experts.outputs, "x": x, "out": out, "sources": sources}
        fields |= {"out_stride": experts.outputs}
        fields |= {"experts": experts.count, "stride": experts.stride, "offsets": routing.offsets}
        if method == "mma":
            self._launch("mma_linear", weight.format, x.device, **fields, **gpu_product.staging_fields(weight, len(x)))
            return
        work = pairs * weight.data.numel() // experts.count
        self._launch("grouped_linear", weight.format, x.device, work, **fields)


def _loop_over_experts(
    x: Tensor,
    experts: Experts,
    offsets: Tensor,
    sources: Tensor | None,
    out: Tensor,
    norm: Norm | None,
    activation: Activation | ClampedSwiglu,
) -> None:
    for expert, (start, stop) in zip(experts.projections, pairwise(offsets.tolist()), strict=True):
        if start < stop:
            rows = x[start:stop] if sources is None else x.index_select(0, sources[start:stop])
            rows = rows if norm is None else norm(rows)
            products = expert(rows, torch.float32, packed_bias=experts.weight.bias is not None)
            out[start:stop] = activate(products, activation, experts.weight.layout.gated)


class CombineOp(PlanOp):
    name = "moe"

    def forward(
        self,
        step: Step,
        results: Tensor,
        routing: Routing,
        shared: tuple[Tensor, Tensor] | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        """Sum each token's expert `results` by their routing weights, and add the residual. `shared` holds a shared
        expert's output and the router's logits, whose last column is that expert's gate."""
        (rows, width), (shared_out, logits) = out.shape, shared or (None, None)
        buffers = {"out": out, "residual": residual, "shared": shared_out}
        check_rows(step.tokens.device, len(step.tokens), **{name: (tensor, width) for name, tensor in buffers.items()})
        check_rows(out.device, rows, logits=(logits, routing.experts + 1), weights=(routing.weights, routing.active))
        check_rows(out.device, len(routing.sources), results=(results, width))
        if self._backend(out.device) == "torch":

            def run() -> None:
                active_rows = slice(step.count)
                total = (results[routing.places[active_rows]] * routing.weights[active_rows, :, None]).sum(1)
                if shared_out is not None and logits is not None:
                    total += logits[active_rows, -1:].sigmoid() * shared_out[active_rows]
                out[active_rows] = total if residual is None else total + residual[active_rows]

            submit_python(run)
            return
        fields = {"step": step.header, "rows": rows, "width": width, "active": routing.active, "results": results}
        fields |= {"gates": None if logits is None else logits[:, -1], "gate_stride": routing.experts + 1, **buffers}
        self._launch("combine", torch.float32, out.device, **fields, weights=routing.weights, places=routing.places)
