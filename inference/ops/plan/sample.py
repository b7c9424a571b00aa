"""The sampler's ops. In order: penalties, biases, bans and a token mask; then temperature, top-k, top-p and min-p."""

from itertools import groupby
from operator import attrgetter

import numpy as np
import torch

from ...batching.step import Step
from ...runtime.plan import scratch, submit_python
from ...spec import UNSCALED_LOGITS, LogitsSpec
from .base import PlanOp, check_rows
from .sample_batch import SampleBatch, SampleSettings

# The workspace of cuda/sample.cu, which checks these sizes: bins for each row, and a part for each block of logits.
_LOGITS_PER_BLOCK, _PART_BYTES, _BINS_BYTES = 4096, 10264, 16384


class SampleOp(PlanOp):
    name = "sample"

    def forward(self, logits: torch.Tensor, batch: SampleBatch, step: Step | None = None) -> None:
        """Choose a token for each row of `logits`, or for the step's rows, and leave the results in `batch`.

        The logits of rows that have penalties, biases, bans or a mask may be overwritten. If the launches are recorded
        for replay, they serve only batches with the same `optional_kernels`."""
        rows, vocabulary = logits.shape
        check_rows(batch.device, rows, logits=(logits, vocabulary))
        if rows > batch.capacity:
            raise ValueError(f"There are {rows} rows of logits, but the batch has room for {batch.capacity}")
        backend = self._backend(logits.device)
        if backend == "torch":
            submit_python(lambda: _reference(logits, batch))
            return

        def launch(kernel: str, **fields: object) -> None:
            fields |= {"step": step and step.header, "rows": rows, "vocabulary": vocabulary, "settings": batch.settings}
            # Threads share out whole rows. An estimate of no work keeps a lone row from waking the other threads.
            work = 0 if rows == 1 else None
            self._launch(kernel, torch.float32, logits.device, work, **fields)

        scores = logits
        if batch.optional_kernels.processes_logits:
            if batch.optional_kernels.has_logprobs:  # They are computed from the unprocessed logits.
                scores = scratch(logits.numel(), torch.float32, logits.device)
            launch("process_logits", logits=logits, out=scores)
        workspace = {}
        if backend == "cuda":
            row_bytes = _BINS_BYTES + -(-vocabulary // _LOGITS_PER_BLOCK) * _PART_BYTES
            workspace = {"row_bytes": row_bytes, "workspace": scratch(rows * row_bytes, torch.uint8, logits.device)}
        launch("sample", logits=scores, out=batch.token_ids, **workspace)
        if batch.optional_kernels.has_logprobs:
            launch("logprobs", logits=logits, token_ids=batch.token_ids, logprobs=batch.logprobs, top_ids=batch.top_ids)

    def sample(self, logits: torch.Tensor, rows: list[SampleSettings]) -> SampleBatch:
        """Sample outside a plan, from `[rows, vocabulary]` logits, which are left as they are."""
        batch = SampleBatch(len(rows), logits.device)
        batch.load(rows)
        self(logits.to(torch.float32, copy=batch.optional_kernels.processes_logits).contiguous(), batch)
        return batch


class ScaleLogitsOp(PlanOp):
    name = "sample"  # DS_KI_FALLBACK=sample moves both ops to torch.

    def forward(self, logits: torch.Tensor, spec: LogitsSpec, step: Step | None = None) -> None:
        """Scale and soft-cap `logits` in place: all their rows, or the step's."""
        rows, vocabulary = logits.shape
        check_rows(logits.device, rows, logits=(logits, vocabulary))
        if spec == UNSCALED_LOGITS:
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


def _reference(logits: torch.Tensor, batch: SampleBatch) -> None:
    count = len(batch.rows)
    scores = logits[:count].clone() if batch.optional_kernels.processes_logits else logits[:count]
    for row, settings in enumerate(batch.rows):
        if settings.processes_logits:
            _process(scores[row], settings, batch.history(row))
    uniforms, start = scores.new_tensor([settings.uniform for settings in batch.rows], dtype=torch.float64), 0
    for _, neighbours in groupby(batch.rows, attrgetter("temperature", "top_k", "top_p", "min_p")):
        rows = slice(start, start + len(list(neighbours)))
        start = rows.stop
        batch.token_ids[rows] = _pick(scores[rows], batch.rows[rows.start], uniforms[rows])
    if batch.optional_kernels.has_logprobs:
        logprobs = logits[:count].log_softmax(1)
        top_ids = logits[:count].argsort(dim=1, descending=True, stable=True)[:, : batch.top_ids.shape[1]]
        reported = torch.cat([batch.token_ids[:count, None].clamp(min=0), top_ids], 1)
        batch.top_ids[:count, : top_ids.shape[1]] = top_ids
        batch.logprobs[:count, : reported.shape[1]] = logprobs.gather(1, reported)


def _process(logits: torch.Tensor, settings: SampleSettings, history: torch.Tensor) -> None:
    vocabulary = len(logits)

    def in_vocabulary(ids: torch.Tensor) -> torch.Tensor:
        return (ids >= 0) & (ids < vocabulary)

    def counts(ids: torch.Tensor) -> torch.Tensor:
        return ids[in_vocabulary(ids)].bincount(minlength=vocabulary)

    if len(history):
        penalty, generated = settings.repetition_penalty, counts(history[settings.prompt_length :])
        logits[:] = torch.where(
            counts(history) > 0, torch.where(logits < 0, logits * penalty, logits / penalty), logits
        )
        logits -= (generated > 0) * settings.presence_penalty + generated * settings.frequency_penalty
    if settings.bias is not None:
        ids, values = settings.bias.tensors(logits.device)
        ids, values = ids[in_vocabulary(ids)], values[in_vocabulary(ids)]
        logits[ids] = torch.where(values.isneginf(), values, logits[ids] + values)
    logits[[token for token in settings.banned_ids if 0 <= token < vocabulary]] = -torch.inf
    if settings.mask is not None:
        allowed = np.unpackbits(settings.mask.view(np.uint8), count=vocabulary, bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)


def _pick(logits: torch.Tensor, settings: SampleSettings, uniforms: torch.Tensor) -> torch.Tensor:
    """Sample by inverting the CDF, from rows that share their temperature, top-k, top-p and min-p."""
    top_k, top_p, min_p = settings.top_k, settings.top_p, settings.min_p
    largest, picks = logits.max(1)
    if settings.temperature > 0:
        order = None
        if top_k or top_p < 1 or min_p:
            logits, order = logits.sort(dim=1, descending=True, stable=True)
        weights = ((logits - largest[:, None]).double() / settings.temperature).exp()
        if 0 < top_k < logits.shape[1]:
            weights *= logits >= logits[:, top_k - 1, None]
        if top_p < 1:
            weights[:, 1:] *= weights.cumsum(1)[:, :-1] < top_p * weights.sum(1, keepdim=True)
        cdf = (weights * (weights >= min_p)).cumsum(1)  # The largest weight is 1, so min-p is already relative to it.
        picks = (cdf <= uniforms[:, None] * cdf[:, -1:]).sum(1).clamp(max=logits.shape[1] - 1)
        picks = picks if order is None else order.gather(1, picks[:, None])[:, 0]
    return torch.where(largest.isfinite(), picks, -1)
