"""Looks up and sums the embeddings of a token, its position and its type."""

import torch

from ...runtime.plan import submit_python
from ...runtime.step import Step
from ...weights.packed import NO_WEIGHT, PackedWeight
from .base import PlanOp, check_rows


class EmbeddingOp(PlanOp):
    name = "embedding"

    def forward(
        self,
        step: Step,
        out: torch.Tensor,
        weight: PackedWeight | None,
        positions: torch.Tensor | None = None,
        types: torch.Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        """`out[t] = scale * weight[id] + positions[position] + types[type]`, with fp32 position and type tables.

        With no `weight`, or an id below zero, the first term is what `out[t]` already holds.
        """
        check_rows(step.tokens.device, len(step.tokens), out=(out, weight.inputs if weight else out.shape[1]))
        for table in positions, types:
            if table is not None:
                check_rows(out.device, len(table), table=(table, out.shape[1]))
        if self._backend(out.device) == "torch":
            submit_python(lambda: _reference(step, out[: step.count], weight, positions, types, scale))
            return
        self._launch(
            "embedding",
            weight.format if weight else torch.float32,
            out.device,
            step=step.header,
            tokens=step.tokens,
            rows=len(out),
            width=out.shape[1],
            out=out,
            **(weight.kernel_fields() if weight else NO_WEIGHT),
            scale=scale,
            positions=positions,
            types=types,
        )


def _reference(
    step: Step,
    out: torch.Tensor,
    weight: PackedWeight | None,
    positions: torch.Tensor | None,
    types: torch.Tensor | None,
    scale: float,
) -> None:
    if weight is not None:
        ids = step.column("id")
        torch.where(ids[:, None] < 0, out, weight.gather(ids.clamp(min=0)) * scale, out=out)
    if positions is not None:
        out += positions[step.column("position")]
    if types is not None:
        out += types[step.column("type")]
