"""Looks up and sums a token's word, position and type."""

import torch

from ...runtime.plan import submit_python
from ...runtime.step import ID, POSITION, TYPE, Step
from ...weights.packed import Weight
from ..base import BaseOp
from .base import check_rows


class EmbeddingOp(BaseOp):
    name = "embedding"

    def forward(
        self,
        step: Step,
        out: torch.Tensor,
        words: Weight | None,
        positions: torch.Tensor | None = None,
        types: torch.Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        """`out[t] = scale * words[id] + positions[position] + types[type]`, with fp32 position and type tables.

        With no `words`, or an id below zero, the first term is what `out[t]` already holds.
        """
        check_rows(step.tokens.device, len(step.tokens), out=(out, words.inputs if words else out.shape[1]))
        for table in positions, types:
            if table is not None:
                check_rows(out.device, len(table), table=(table, out.shape[1]))
        if self._backend(out.device) == "torch":
            submit_python(lambda: _reference(step, out[: step.count], words, positions, types, scale))
            return
        self._launch(
            "embedding",
            words.data.dtype if words else torch.float32,
            out.device,
            step=step.header,
            tokens=step.tokens,
            rows=len(out),
            width=out.shape[1],
            out=out,
            weight=words and words.data,
            scales=words and words.scales,
            columns=words and words.columns,
            mean=words and words.mean,
            scale=scale,
            positions=positions,
            types=types,
        )


def _reference(
    step: Step,
    out: torch.Tensor,
    words: Weight | None,
    positions: torch.Tensor | None,
    types: torch.Tensor | None,
    scale: float,
) -> None:
    if words is not None:
        ids = step.column(ID)
        torch.where(ids[:, None] < 0, out, words.gather(ids.clamp(min=0)) * scale, out=out)
    if positions is not None:
        out += positions[step.column(POSITION)]
    if types is not None:
        out += types[step.column(TYPE)]
