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
from ...weights.packed import PackedWeight
from . import gpu_product
from .base import PlanOp, check_rows
from .linear import LinearOp, activate, product_fields
from .norm import Norm
from .projection import Projection


@dataclass(frozen=True)
class Routing:
    """As in params/moe.h: fp32 `weights`, and the rest int32."""

    weights: Tensor
    chosen: Tensor
    places: Tensor
    sources: Tensor
    offsets: Tensor

    @staticmethod
    def row_size(experts: int, active: int) -> int:
        """How many 32-bit words a token needs, if there may be only one token."""
        return 4 * active + experts + 1

    @classmethod
    def within(cls, memory: Tensor, experts: int, active: int) -> "Routing":
        """Views of an fp32 `[tokens, row_size]` buffer."""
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


class RouteOp(PlanOp):
    name = "moe"

    def forward(self, step: Step, logits: Tensor, routing: Routing, normalize: bool) -> None:
        """Fills `routing` from the first `experts` columns of `logits`, which it may overwrite."""
        width = max(logits.shape[1], routing.experts)
        check_rows(step.tokens.device, len(step.tokens), logits=(logits, width), to=(routing.weights, routing.active))
        if self._backend(logits.device) == "torch":
            submit_python(lambda: _route(logits[: step.count, : routing.experts], routing, normalize))
            return
        sizes = {"rows": len(logits), "width": width, "experts": routing.experts, "active": routing.active}
        fields = {"step": step.header, "logits": logits, "normalize": normalize, **sizes, **vars(routing)}
        self._launch("route", torch.float32, logits.device, **fields)


def _route(logits: Tensor, routing: Routing, normalize: bool) -> None:
    count, active = len(logits), routing.active
    weights, chosen = (part[:, :active] for part in logits.softmax(1).sort(dim=1, descending=True, stable=True))
    order = chosen.flatten().argsort(stable=True)
    routing.weights[:count] = weights / weights.sum(1, keepdim=True) if normalize else weights
    routing.chosen[:count] = chosen
    routing.places[:count] = order.argsort().view(count, active)
    routing.sources[: len(order)] = order // active
    routing.offsets[:] = (chosen.flatten() + 1).bincount(minlength=routing.experts + 1).cumsum(0)


@dataclass(frozen=True)
class Experts:
    """`count` matrices with `outputs` each. They are the outputs of `weight`, evenly spaced (weights/entries.py)."""

    weight: PackedWeight
    count: int
    outputs: int
    op: LinearOp

    @property
    def stride(self) -> int:
        return self.weight.outputs // self.count

    @cached_property
    def each(self) -> list[Projection]:
        """If gated, with the gate's rows and then the others."""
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
        activation: Activation = "none",
    ) -> None:
        """`out = activation(norm(x) W')`, with a row for each sorted pair and that pair's expert as W. `x` has such
        rows too, or `from_tokens` one for each token."""
        weight, tokens, pairs = experts.weight, len(routing.weights), len(routing.sources)
        check_rows(weight.data.device, tokens if from_tokens else pairs, x=(x, weight.inputs))
        check_rows(x.device, pairs, out=(out, experts.outputs))
        if routing.experts != experts.count or experts.outputs > experts.stride:
            raise ValueError(f"The routing is for {routing.experts} experts, and the matrix does not hold them")
        where, sources = self._backend(x.device), routing.sources if from_tokens else None
        method = gpu_product.experts_method(weight.format, tokens, pairs / experts.count) if where == "cuda" else None
        if where == "torch" or method == "cublas":
            submit_python(partial(_one_by_one, x, experts, routing.offsets, sources, out, norm, activation))
            return
        fields = product_fields(weight, norm, activation) | {"step": None, "residual": None, "bias": None}
        fields |= {"rows": pairs, "outputs": experts.outputs, "x": x, "out": out, "sources": sources}
        fields |= {"experts": experts.count, "stride": experts.stride, "offsets": routing.offsets}
        if method == "mma":
            self._launch("mma_linear", weight.format, x.device, **fields, **gpu_product.staging_fields(weight, len(x)))
            return
        work = pairs * weight.data.numel() // experts.count
        self._launch("grouped_linear", weight.format, x.device, work, **fields)


def _one_by_one(
    x: Tensor,
    experts: Experts,
    offsets: Tensor,
    sources: Tensor | None,
    out: Tensor,
    norm: Norm | None,
    activation: Activation,
) -> None:
    for expert, (start, stop) in zip(experts.each, pairwise(offsets.tolist()), strict=True):
        if start < stop:
            rows = x[start:stop] if sources is None else x.index_select(0, sources[start:stop])
            products = expert(rows if norm is None else norm(rows), torch.float32)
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
        """Sums each token's `results` by their weights, and adds the residual. `shared` is a shared expert's result,
        and the router's logits, whose last column is its gate."""
        (rows, width), (common, logits) = out.shape, shared or (None, None)
        buffers = {"out": out, "residual": residual, "shared": common}
        check_rows(step.tokens.device, len(step.tokens), **{name: (each, width) for name, each in buffers.items()})
        check_rows(out.device, rows, logits=(logits, routing.experts + 1), weights=(routing.weights, routing.active))
        check_rows(out.device, len(routing.sources), results=(results, width))
        if self._backend(out.device) == "torch":

            def run() -> None:
                live = slice(step.count)
                total = (results[routing.places[live]] * routing.weights[live, :, None]).sum(1)
                if common is not None and logits is not None:
                    total += logits[live, -1:].sigmoid() * common[live]
                out[live] = total if residual is None else total + residual[live]

            submit_python(run)
            return
        fields = {"step": step.header, "rows": rows, "width": width, "active": routing.active, "results": results}
        fields |= {"gates": None if logits is None else logits[:, -1], "gate_stride": routing.experts + 1, **buffers}
        self._launch("combine", torch.float32, out.device, **fields, weights=routing.weights, places=routing.places)
