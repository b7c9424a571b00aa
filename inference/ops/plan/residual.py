"""The residual connection, for when a norm or a scale prevents fusing it into a linear op's epilogue."""

import torch

from ...batching.step import Step
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows
from .norm import Norm, norm_fields


class ResidualOp(PlanOp):
    name = "residual"

    def forward(
        self, step: Step, x: torch.Tensor, residual: torch.Tensor, out: torch.Tensor, norm: Norm | None, scale: float
    ) -> None:
        """Compute `out = residual + scale * norm(x)` on the step's rows."""
        rows, width = x.shape
        check_rows(step.tokens.device, len(step.tokens), x=(x, width), residual=(residual, width), out=(out, width))
        if self._backend(x.device) == "torch":

            def run() -> None:
                branch = x[: step.count] if norm is None else norm(x[: step.count])
                torch.add(residual[: step.count], branch, alpha=scale, out=out[: step.count])

            submit_python(run)
            return
        fields = dict(step=step.header, rows=rows, width=width, x=x, residual=residual, out=out, scale=scale)
        self._launch("residual", torch.float32, x.device, x.numel(), **fields, **norm_fields(norm))
