"""Transformer-XL's relative positions, as a case of disentangled attention.

With the content bias u, the position bias v and the position key p of a distance, a product is
`(q + u) . k + (q + v) . p`. The queries are given v, and it becomes `q . k + q . p + k . (u - v)`: the position query
is a constant. No table can hold p for every distance, so each step projects those that its sequences span."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.step import Step
from ..ops.plan.heads import Heads, PositionVectors
from ..ops.plan.linear import LinearOp
from ..runtime.plan import submit_python
from ..runtime.target import Target
from ..spec import SinusoidalPositions
from ..weights.packed import PackedWeight
from ..weights.store import WeightStore
from .arena import Arena


class SinusoidalPositionKeys:
    def __init__(
        self, spec: SinusoidalPositions, name: str, store: WeightStore, target: Target, heads: Heads, own: range
    ) -> None:
        """`own` has this rank's heads."""
        content, self._query_bias = (
            store.tensors[f"{name}.{part}.weight"][own.start : own.stop] for part in ("content_bias", "position_bias")
        )
        self._position_queries, self._heads, self._theta = (content - self._query_bias)[:, None], heads, spec.theta
        self._weight, self._linear = store.matrices[f"{name}.positions"], LinearOp(target)
        # A step of n tokens has fewer than 2 * n distances.
        inner = self._weight.outputs
        self._vectors, self._projected = ("position_vectors", 4 * inner), ("position_keys", 2 * inner)
        self._buckets = "position_buckets", 2
        self.scratch = [self._vectors, self._projected, self._buckets]

    def with_query_bias(self, qkv: PackedWeight) -> PackedWeight:
        bias = F.pad(self._query_bias.flatten(), (0, qkv.outputs - self._query_bias.numel()))
        return qkv.with_bias(bias if qkv.bias is None else bias + qkv.layout.layer_order(qkv.bias))

    def project(self, arena: Arena) -> PositionVectors:
        """Return the vectors of every distance that the arena can hold, and compute those that the step needs."""
        values = arena[self._vectors].view(2, self._heads.queries, 2 * arena.capacity, self._heads.size)
        vectors = PositionVectors(values, arena[self._buckets].view(torch.int32).view(-1)[:-1])
        submit_python(partial(self._fill, arena.step, arena[self._projected], vectors))
        return vectors

    def _fill(self, step: Step, workspace: Tensor, vectors: PositionVectors) -> None:
        key, heads, device = ("sinusoids", self._theta, self._weight.inputs), self._heads, workspace.device
        if key not in step.derived:
            table = step.table
            reach = int(max((table["slot"] - table["first"]).max(), (table["last"] - 1 - table["slot"]).max()))
            reach = reach if step.dense is None else step.dense.bias.shape[-1] - 1
            step.derived[key] = _sinusoids(reach, self._weight.inputs, self._theta, device)
            # A tile's spare lanes may ask for a greater distance. They get the greatest that there is.
            buckets = torch.arange(len(vectors.buckets), device=device).clamp_(
                vectors.reach - reach, vectors.reach + reach
            )
            vectors.buckets.copy_(buckets)
        sinusoids = step.derived[key]
        count, first = len(sinusoids), vectors.reach - len(sinusoids) // 2
        projected = workspace.view(-1, self._weight.outputs)[:count]
        self._linear(sinusoids, self._weight, projected)
        vectors.values[0, :, first : first + count] = projected.view(count, heads.queries, heads.size).transpose(0, 1)
        vectors.values[1, :, first : first + count] = self._position_queries


def _sinusoids(reach: int, width: int, theta: float, device: torch.device) -> Tensor:
    """Return alternating sines and cosines for each query slot less key slot, from `-reach` to `reach`."""
    frequencies = 1 / theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
    angles = torch.arange(-reach, reach + 1, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
