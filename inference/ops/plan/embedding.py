"""Looks up and sums the embeddings of a token, its position and its type."""

import torch

from ...batching.step import Step
from ...runtime.plan import submit_python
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
        first_id: int = 0,
    ) -> None:
        """Compute `out[t] = scale * weight[id] + positions[position] + types[type]`. The last two tables are fp32.

        With no `weight`, or a negative id, the first term is what `out[t]` already holds. `weight` may be a vocabulary
        shard that starts at `first_id`. The term is then 0 for ids outside it; negative ids belong to the first shard.
        """
        check_rows(step.tokens.device, len(step.tokens), out=(out, weight.inputs if weight else out.shape[1]))
        for table in positions, types:
            if table is not None:
                check_rows(out.device, len(table), table=(table, out.shape[1]))
        if weight is not None and "order" in weight.parts:
            raise ValueError("An embedding table with reordered columns, as desc_act gives, is not supported")
        if self._backend(out.device) == "torch":
            submit_python(lambda: _reference(step, out[: step.count], weight, positions, types, scale, first_id))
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
            first_id=first_id,
            ids=weight.outputs if weight else 0,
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
    first_id: int,
) -> None:
    if weight is not None:
        rows = step.column("id")[:, None] - first_id
        clamped = rows.clamp(0, weight.outputs - 1)
        outside_shard = 0 if first_id else torch.where(rows < 0, out, 0)
        out.copy_(torch.where(rows == clamped, weight.gather(clamped[:, 0]) * scale, outside_shard))
    if positions is not None:
        out += positions[step.column("position")]
    if types is not None:
        out += types[step.column("type")]
