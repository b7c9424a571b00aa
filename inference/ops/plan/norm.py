"""The norms of a block. Most run as a linear op's prologue; `NormOp` runs those whose result joins the residual."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ...batching.step import Step
from ...runtime.abi import ELEMENT_TYPES, NORM_KINDS
from ...runtime.plan import submit_python
from ...runtime.target import Target
from ...spec import NormSpec
from ...weights.store import WeightStore
from .. import layer_norm
from .base import PlanOp, check_rows


@dataclass(frozen=True)
class Norm:
    """A norm with fp32 `[width]` parameters. `kind` is "layer_norm", "rms_norm", or "no_norm" for only a gain."""

    kind: str
    gain: torch.Tensor | None
    shift: torch.Tensor | None
    epsilon: float

    @classmethod
    def stored(cls, name: str, spec: NormSpec, store: WeightStore) -> "Norm":
        return cls(spec.kind, *store.gain_and_shift(name, spec), spec.epsilon)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the norm in torch, as the reference for a kernel's prologue."""
        if self.kind == "layer_norm":
            return F.layer_norm(x, x.shape[-1:], self.gain, self.shift, self.epsilon)
        if self.kind == "no_norm":
            return x if self.gain is None else x * self.gain
        normed = F.rms_norm(x, x.shape[-1:], self.gain, self.epsilon)
        return normed if self.shift is None else normed + self.shift


def norm_fields(norm: Norm | None) -> dict[str, Any]:
    """Return the params fields for a kernel that has the norm fused into it."""
    if norm is None:
        return {"norm": NORM_KINDS.index("no_norm"), "gain": None, "shift": None, "epsilon": 0.0}
    return {"norm": NORM_KINDS.index(norm.kind), "gain": norm.gain, "shift": norm.shift, "epsilon": norm.epsilon}


class NormOp(PlanOp):
    """A standalone norm. It shares its kernel, reference and DS_KI_FALLBACK name with the public op of that kind."""

    def __init__(self, target: Target, norm: Norm) -> None:
        self.name = norm.kind
        super().__init__(target)
        self.norm = norm

    def forward(self, step: Step, x: torch.Tensor) -> None:
        """Normalise the step's rows of `x` in place."""
        norm, (rows, width) = self.norm, x.shape
        check_rows(step.tokens.device, len(step.tokens), x=(x, width))
        if self._backend(x.device) == "torch":
            submit_python(lambda: self._reference(x[: step.count]))
            return
        self._launch(
            self.name, torch.float32, x.device, x.numel(),
            step=step.header, rows=rows, width=width, x=x, x_stride=width, residual=None, residual_stride=0,
            out=x, sum=None, bias=None, gain=norm.gain, shift=norm.shift, vector_type=ELEMENT_TYPES[torch.float32],
            zero_centered=0, epsilon=norm.epsilon,
        )  # fmt: skip

    def _reference(self, x: torch.Tensor) -> None:
        norm = self.norm
        x.copy_(layer_norm.reference(norm.kind, False, x, None, None, norm.gain, norm.shift, norm.epsilon, False))
