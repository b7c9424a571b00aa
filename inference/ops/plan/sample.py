"""Picks the next token from logits: greedily, or by temperature, top-k, top-p and min-p, in that order."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from ...batching.step import Step
from ...runtime.abi import MAX_BANNED, SAMPLE_SETTINGS
from ...runtime.plan import scratch, submit_python
from ...spec import AS_THEY_ARE, LogitsSpec
from .base import PlanOp, check_rows

SETTINGS_SIZE = SAMPLE_SETTINGS.itemsize // 8
_BITS = (1 << 64) - 1
_PART, _PART_BYTES, _BINS_BYTES = 4096, 10264, 16384  # Of the structs in cuda/sample.cu, which checks them.
Records = list[tuple[float, ...]]
"""A `Sampling.record` for each row."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    banned: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(self.banned) > MAX_BANNED:
            raise ValueError(f"At most {MAX_BANNED} tokens can be banned, not {len(self.banned)}")

    def record(self, uniform: float = 0.0) -> tuple[float, ...]:
        """One row's `SampleSettings`, as in params/sample.h."""
        spare = (0,) * (MAX_BANNED - len(self.banned))
        return uniform, self.temperature, self.top_k, self.top_p, self.min_p, len(self.banned), *self.banned, *spare


def random_bits(seed: int, index: int) -> int:
    """Number `index` of a SplitMix64 stream. Having no state, it is the same however the steps fall."""
    bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _BITS
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _BITS
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _BITS
    return bits ^ bits >> 31


class SampleOp(PlanOp):
    name = "sample"

    def forward(
        self, logits: torch.Tensor, settings: torch.Tensor, out: torch.Tensor, step: Step | None = None
    ) -> None:
        """Fills int64 `out` from `logits`, which it overwrites: all their rows, or the step's. `settings` has a
        float64 `Sampling.record` for each. A row with a NaN or with no finite maximum gives -1."""
        rows, vocabulary = logits.shape
        check_rows(out.device, rows, logits=(logits, vocabulary))
        wanted = [(torch.float64, rows * SETTINGS_SIZE), (torch.int64, rows)]
        if [(part.dtype, part.numel()) for part in (settings, out)] != wanted:
            raise ValueError(f"settings and out must have these dtypes and sizes: {wanted}")
        if self._backend(logits.device) == "torch":
            submit_python(lambda: _reference(logits, settings[: step.count if step else rows], out))
            return
        fields: dict[str, object] = {"step": step and step.header, "rows": rows, "vocabulary": vocabulary}
        if self._backend(logits.device) == "cuda":
            row_bytes = _BINS_BYTES + -(-vocabulary // _PART) * _PART_BYTES
            fields |= {"row_bytes": row_bytes, "workspace": scratch(rows * row_bytes, torch.uint8, logits.device)}
        work = 0 if rows == 1 else None  # Threads share out rows.
        self._launch("sample", logits.dtype, logits.device, work, **fields, logits=logits, settings=settings, out=out)

    def draw(self, logits: torch.Tensor, records: Records) -> torch.Tensor:
        """The same outside a plan, into a new tensor."""
        settings = torch.from_numpy(np.array(records, np.float64)).to(logits.device)
        picks = torch.empty(len(records), dtype=torch.int64, device=logits.device)
        self(logits.float().contiguous(), settings, picks)
        return picks


class ScaleLogitsOp(PlanOp):
    name = "sample"

    def forward(self, logits: torch.Tensor, spec: LogitsSpec, step: Step | None = None) -> None:
        """Scales and soft-caps `logits` in place: all their rows, or the step's."""
        rows, vocabulary = logits.shape
        check_rows(logits.device, rows, logits=(logits, vocabulary))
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


def _reference(logits: torch.Tensor, settings: torch.Tensor, out: torch.Tensor) -> None:
    """Neighbouring rows that differ only in their random numbers go together."""
    values = settings.numpy(force=True)
    changes = np.flatnonzero((values[1:, 1:] != values[:-1, 1:]).any(1)) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(values)]):
        out[start:stop] = _pick(logits[start:stop], values[start].view(SAMPLE_SETTINGS)[0], settings[start:stop, 0])


def _pick(logits: torch.Tensor, record: np.void, uniform: torch.Tensor) -> torch.Tensor:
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
