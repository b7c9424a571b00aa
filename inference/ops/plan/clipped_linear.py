"""A matrix product whose inputs and outputs are clamped to learned bounds, as in Gemma 4's vision tower."""

from functools import partial
from typing import NamedTuple

import torch

from ...batching.step import Step
from ...config import Activation
from ...runtime.plan import submit_python
from ...runtime.target import Target
from ...weights.packed import PackedWeight
from .activations import activate
from .linear import LinearOp
from .norm import Norm

_CPU_ROWS = 256  # The clamps then find their operands in the processor's cache.


class Bounds(NamedTuple):
    inputs: tuple[float, float]
    outputs: torch.Tensor
    """`[2, rows]`: the lower and the upper bound of each row of the matrix, in the layer's order."""


class ClippedLinearOp(LinearOp):
    """The clamps lie between the product and what is usually fused with it, so torch runs the norm and activation."""

    def __init__(self, target: Target, weight: PackedWeight, bounds: Bounds) -> None:
        super().__init__(target)
        layout, self._input_bounds = weight.layout, bounds.inputs
        self._ungated = weight.ungated()
        self._output_bounds = [
            layout.stored_order(bound.to(weight.data.device), slice(0, layout.stored_rows)) for bound in bounds.outputs
        ]

    def forward(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        out: torch.Tensor,
        *,
        step: Step | None = None,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: torch.Tensor | None = None,
        greedy: bool = False,
    ) -> None:
        """Compute `out = activation(clamp(clamp(norm(x)) W' + bias)) + residual`, with the constructor's `weight`."""
        submit_python(partial(self._run, x, weight, out, step, norm, activation, residual))

    def _run(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        out: torch.Tensor,
        step: Step | None,
        norm: Norm | None,
        activation: Activation,
        residual: torch.Tensor | None,
    ) -> None:
        count = len(x) if step is None else step.count
        size = _CPU_ROWS if x.is_cpu else max(count, 1)
        for rows in (slice(start, min(start + size, count)) for start in range(0, count, size)):
            inputs = (x[rows] if norm is None else norm(x[rows])).clamp(*self._input_bounds)
            sums = inputs.new_empty(len(inputs), self._ungated.outputs)
            super().forward(inputs, self._ungated, sums)
            products = weight.layout.layer_order(sums.clamp_(*self._output_bounds))
            result = activate(products, activation, weight.layout.gated)
            out[rows] = result if residual is None else result + residual[rows]
