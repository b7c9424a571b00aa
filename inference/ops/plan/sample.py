"""Picks the next token from logits: greedily, or by temperature, top-k, top-p and min-p, in that order."""

from dataclasses import dataclass

import numpy as np
import torch

from ...runtime.abi import MAX_BANNED, SAMPLE_SETTINGS
from ...runtime.plan import submit_python
from ...runtime.step import Step
from ...spec import AS_THEY_ARE, LogitsSpec
from .base import PlanOp, check_rows

SETTINGS_SIZE = SAMPLE_SETTINGS.itemsize // 8


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    banned: tuple[int, ...] = ()

    def tensor(self) -> torch.Tensor:
        """As `SampleSettings` in params/sample.h."""
        if len(self.banned) > MAX_BANNED:
            raise ValueError(f"At most {MAX_BANNED} tokens can be banned, not {len(self.banned)}")
        record = np.zeros(1, SAMPLE_SETTINGS)
        for name in "temperature", "top_k", "top_p", "min_p":
            record[name] = getattr(self, name)
        record["banned_count"], record["banned"][0, : len(self.banned)] = len(self.banned), self.banned
        return torch.from_numpy(record.view(np.float64))


class SampleOp(PlanOp):
    name = "sample"

    def forward(
        self, step: Step, logits: torch.Tensor, settings: torch.Tensor, uniform: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Fills int64 `out` from `logits`, which it overwrites, and one float64 `uniform` number a row.

        A row with a NaN or with no finite maximum gives -1.
        """
        check_rows(step.tokens.device, len(step.tokens), logits=(logits, logits.shape[1]))
        wanted = [(torch.float64, SETTINGS_SIZE), (torch.float64, len(logits)), (torch.int64, len(logits))]
        if [(part.dtype, part.numel()) for part in (settings, uniform, out)] != wanted:
            raise ValueError(f"settings, uniform and out must have these dtypes and sizes: {wanted}")
        if self._backend(logits.device) == "torch":
            submit_python(lambda: out[: step.count].copy_(_pick(logits[: step.count], settings, uniform[: step.count])))
            return
        self._launch(
            "sample",
            logits.dtype,
            logits.device,
            step=step.header,
            rows=len(logits),
            vocabulary=logits.shape[1],
            logits=logits,
            settings=settings,
            uniform=uniform,
            out=out,
        )


class ScaleLogitsOp(PlanOp):
    name = "sample"

    def forward(self, logits: torch.Tensor, spec: LogitsSpec, step: Step | None = None) -> None:
        """Scales and soft-caps `logits` in place: all their rows, or the step's."""
        rows, vocabulary = logits.shape
        check_rows(logits.device, len(step.tokens) if step else rows, logits=(logits, vocabulary))
        if spec == AS_THEY_ARE:
            return
        if self._backend(logits.device) == "torch":

            def run() -> None:
                scaled = logits[: step.count if step else rows].mul_(spec.scale)
                if spec.soft_cap:
                    scaled.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)

            submit_python(run)
            return
        fields = {"step": step and step.header, "rows": rows, "vocabulary": vocabulary, "logits": logits}
        self._launch("scale_logits", torch.float32, logits.device, **fields, scale=spec.scale, soft_cap=spec.soft_cap)


def _pick(logits: torch.Tensor, settings: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    record = settings.numpy(force=True).view(SAMPLE_SETTINGS)[0]
    temperature, top_k, top_p, min_p = (float(record[name]) for name in ("temperature", "top_k", "top_p", "min_p"))
    banned = record["banned"][: int(record["banned_count"])]
    logits[:, [int(token) for token in banned if 0 <= token < logits.shape[1]]] = -torch.inf
    largest, picks = logits.max(1)
    if temperature > 0:
        order = None
        if top_k or top_p < 1 or min_p:
            logits, order = logits.sort(dim=1, descending=True, stable=True)
        weights = ((logits - largest[:, None]).double() / temperature).exp()
        if 0 < top_k < logits.shape[1]:
            weights *= logits >= logits[:, int(top_k) - 1, None]
        if top_p < 1:
            weights[:, 1:] *= weights.cumsum(1)[:, :-1] < top_p * weights.sum(1, keepdim=True)
        sums = (weights * (weights >= min_p)).cumsum(1)
        picks = (sums <= uniform[:, None] * sums[:, -1:]).sum(1).clamp(max=logits.shape[1] - 1)
        picks = picks if order is None else order.gather(1, picks[:, None])[:, 0]
    return torch.where(largest.isfinite(), picks, -1)
