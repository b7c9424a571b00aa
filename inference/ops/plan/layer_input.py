"""Computes one layer's per-layer embedding for each token, and multiplies the layer's gate by it."""

from typing import NamedTuple

import torch

from ...batching.step import Step
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows
from .norm import Norm, norm_fields


class LayerTable(NamedTuple):
    """One layer's columns of a table of per-layer embeddings, which may have any floating dtype."""

    values: torch.Tensor
    scale: float
    given: torch.Tensor
    """An fp32 row for each token, with the same strides. It stands for `scale * values[id]` if the id is negative."""


class LayerInputOp(PlanOp):
    name = "embedding"

    def forward(
        self,
        step: Step,
        gate: torch.Tensor,
        projected: torch.Tensor,
        norm: Norm,
        table: LayerTable | None,
        scale: float,
    ) -> None:
        """Compute `gate[t] *= scale * (norm(projected[t]) + table.scale * table.values[id])` on the step's rows.

        `projected` and the table's tensors may be some columns of wider matrices."""
        rows, width = gate.shape
        check_rows(step.tokens.device, len(step.tokens), gate=(gate, width))
        _check_columns("projected", projected, gate, projected.stride(0))
        if table is not None:
            _check_columns("given", table.given, gate, table.values.stride(0))
            if (table.values.shape[1], table.values.stride(1), table.values.device) != (width, 1, gate.device):
                raise ValueError(f"The table must have {width} adjacent columns on {gate.device}")
        if self._backend(gate.device) == "torch":
            submit_python(lambda: _reference(step, gate, projected, norm, table, scale))
            return
        self._launch(
            "layer_input",
            table.values.dtype if table else torch.float32,
            gate.device,
            gate.numel(),
            step=step.header,
            tokens=step.tokens,
            rows=rows,
            width=width,
            gate=gate,
            projected=projected,
            table=table and table.values,
            given=table and table.given,
            projected_stride=projected.stride(0),
            table_stride=table.values.stride(0) if table else 0,
            **norm_fields(norm),
            table_scale=table.scale if table else 0.0,
            scale=scale,
        )


def _check_columns(name: str, values: torch.Tensor, like: torch.Tensor, stride: int) -> None:
    if (values.shape, values.dtype, values.device, values.stride()) != (
        like.shape,
        like.dtype,
        like.device,
        (stride, 1),
    ):
        raise ValueError(f"{name} must be float32 {list(like.shape)} on {like.device}, with rows {stride} apart")


def _reference(
    step: Step, gate: torch.Tensor, projected: torch.Tensor, norm: Norm, table: LayerTable | None, scale: float
) -> None:
    layer_input = norm(projected[: step.count])
    if table is not None:
        ids = step.column("id")
        looked_up = table.values[ids.clamp(min=0)].float() * table.scale
        layer_input = layer_input + torch.where(ids[:, None] < 0, table.given[: step.count], looked_up)
    gate[: step.count] *= layer_input * scale
