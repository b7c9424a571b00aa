"""A probe is one small call of an op, made twice on the same inputs: on the kernels, and by torch on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...batching.step import Step
from ...runtime.abi import TOKEN
from ...runtime.target import Target

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
"""The allowed error of an element, relative to its magnitude plus the output's RMS, by the dtype a kernel rounds to."""


class Side:
    """One side of a probe: kernels or reference. Both draw the same numbers, and leave torch's generator alone."""

    def __init__(self, target: Target) -> None:
        self.target, self.device = target, target.device
        self._generator = torch.Generator().manual_seed(0)

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.on_host(*shape).to(dtype).to(self.device)

    def step(self, count: int) -> Step:
        """Return a step of `count` tokens with capacity for one more, whose row a kernel must not change."""
        step = Step(count + 1, 1, self.device)
        step.load(np.zeros(count, TOKEN))
        return step


@dataclass(frozen=True)
class Probe:
    kernel: str
    case: str
    call: Callable[[Side], Sequence[Tensor]]
    tolerance: float

    def __str__(self) -> str:
        return f"{self.kernel} ({self.case})"

    def error(self, target: Target) -> float:
        """Return the largest error of any element on the target's kernels, as a multiple of the tolerance."""
        tested = replace(target, flags=replace(target.flags, verbose=False))
        reference = Target(torch.device("cpu"), tested.flags.without_kernels())
        tolerance, worst = self.tolerance, 0.0
        if tolerance and torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):  # type: ignore[attr-defined]
            tolerance = TOLERANCES[torch.bfloat16]  # The user has allowed torch to round the reference's matmuls.
        with torch.no_grad():
            for actual, expected in zip(self.call(Side(tested)), self.call(Side(reference)), strict=True):
                actual, expected = actual.cpu().double(), expected.double()
                errors = (actual - expected).abs() / (tolerance * (expected.abs() + expected.square().mean().sqrt()))
                worst = max(worst, float(errors.nan_to_num(torch.inf).masked_fill(actual == expected, 0).max()))
        return worst
