"""Adds each token's LoRA update to the result of a matrix product, and then applies the product's epilogue."""

import torch

from ...batching.step import Step
from ...config import Activation
from ...runtime import abi
from ...runtime.plan import scratch, submit_python
from ...weights.adapter import matrix_key
from ...weights.packed import PackedWeight
from .activations import activate
from .base import PlanOp
from .norm import Norm, norm_fields


class LoraOp(PlanOp):
    """The second half of `LinearOp`, for a matrix that one of the step's adapters updates. It runs on the same back
    end, since that decides the order of a gated matrix's rows."""

    name = "linear"

    def forward(
        self,
        step: Step,
        x: torch.Tensor,
        weight: PackedWeight,
        sums: torch.Tensor,
        out: torch.Tensor,
        norm: Norm | None,
        activation: Activation,
        residual: torch.Tensor | None,
    ) -> None:
        """Compute `out = activation(sums + norm(x) A' B') + residual`. `sums` has the product with `weight`, in the
        order of its stored rows. It may be `out` if the matrix is not gated."""
        backend_name, adapters = self._backend(x.device), step.adapters
        if backend_name == "torch":
            return submit_python(lambda: _reference(step, x, weight, sums, out, norm, activation, residual))
        matrix, low_rank = adapters.find(matrix_key(weight)), None
        assert matrix is not None
        if backend_name == "cuda":  # Workspaces of one size and dtype are shared, and `sums` may be one of floats.
            low_rank = scratch(4 * len(x) * adapters.max_rank, torch.uint8, x.device)
        self._launch(
            "lora", adapters.distinct[0].dtype, x.device, len(x) * adapters.max_rank * sum(weight.shape),
            step=step.header, sorted_rows=adapters.sorted_rows, matrix=matrix.index, rows=len(x), inputs=weight.inputs,
            outputs=weight.outputs, x=x, sums=sums, width=sums.shape[1], out=out, residual=residual,
            **norm_fields(norm), activation=abi.ACTIVATIONS.index(activation), gated=weight.layout.gated,
            max_rank=adapters.max_rank, low_rank=low_rank,
        )  # fmt: skip


def _reference(
    step: Step,
    x: torch.Tensor,
    weight: PackedWeight,
    sums: torch.Tensor,
    out: torch.Tensor,
    norm: Norm | None,
    activation: Activation,
    residual: torch.Tensor | None,
) -> None:
    for adapter in step.adapters.distinct:
        if (matrix := adapter.matrices.get(matrix_key(weight))) is not None:
            rows = step.adapters.rows_of(adapter)
            inputs = x[rows] if norm is None else norm(x[rows])
            sums.index_add_(0, rows, inputs @ matrix.a.T @ matrix.b[: sums.shape[1]].T)
    if sums is not out or activation != "none":
        result = activate(weight.layout.layer_order(sums[: step.count]), activation, weight.layout.gated)
        out[: step.count] = result if residual is None else result + residual[: step.count]
