"""The residual connection, for when a norm or a scale prevents fusing it into a linear op's epilogue."""

import torch

from ...batching.step import Step
from ...runtime.plan import submit_python
from .base import PlanOp, check_rows
from .norm import Norm, norm_fields


class ResidualOp(PlanOp):
    name = "residual"

    def forward(
        self,
        step: Step,
        x: torch.Tensor,
        residual: torch.Tensor | None,
        out: torch.Tensor,
        norm: Norm | None,
        scale: float,
        output_scale: float = 1.0,
    ) -> None:
        """Compute `out = output_scale * (residual + scale * norm(x))` on the step's rows. No residual counts as 0."""
        rows, width = x.shape
        check_rows(step.tokens.device, len(step.tokens), x=(x, width), residual=(residual, width), out=(out, width))
        if self._backend(x.device) == "torch":

            def run() -> None:
                branch = x[: step.count] if norm is None else norm(x[: step.count])
                stream = x.new_zeros(()) if residual is None else residual[: step.count]
                torch.add(stream, branch, alpha=scale, out=out[: step.count]).mul_(output_scale)

            submit_python(run)
            return
        fields = dict(step=step.header, rows=rows, width=width, x=x, residual=residual, out=out)
        fields |= dict(scale=scale, output_scale=output_scale)
        self._launch("residual", torch.float32, x.device, x.numel(), **fields, **norm_fields(norm))
