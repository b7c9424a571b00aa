"""Overwrites the rows of a step's padding, for a model that masks padded queries as well as padded keys."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from ...batching.attention_schedule import sequence_starts
from ...batching.step import Step
from ...runtime.abi import Table
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows


def is_padding(table: Table) -> NDArray[np.bool_]:
    """Return which tokens are padding, which is the only kind that does not see its own key."""
    return np.logical_or(table["slot"] < table["first"], table["slot"] >= table["last"])


class FillPaddingOp(PlanOp):
    name = "attention"

    def forward(self, step: Step, out: torch.Tensor, values: torch.Tensor | None = None) -> None:
        """Set each padded token's row of `out` to the mean of `values` over its whole sequence, or without them to 0.

        `values` has the shape of `out`, and may be some columns of a wider buffer."""
        check_rows(step.tokens.device, len(step.tokens), out=(out, out.shape[1]))
        if values is not None and (values.shape, values.dtype, values.stride(1)) != (out.shape, out.dtype, 1):
            raise ValueError(f"values must be float32 {list(out.shape)}, with contiguous rows")
        if self._backend(out.device) == "torch":
            submit_python(lambda: _reference(step, out, values))
            return
        fields = {"step": step.header, "tokens": step.tokens, "rows": len(out), "width": out.shape[1], "out": out}
        stride = 0 if values is None else values.stride(0)
        self._launch("fill_padding", torch.float32, out.device, **fields, values=values, stride=stride)


def _reference(step: Step, out: torch.Tensor, values: torch.Tensor | None) -> None:
    padding = is_padding(step.table)
    for start, stop in pairwise([*sequence_starts(step.table), step.count]):
        if padding[start:stop].any():
            rows = torch.from_numpy(start + np.flatnonzero(padding[start:stop])).to(out.device)
            out[rows] = 0 if values is None else values[start:stop].mean(0)
