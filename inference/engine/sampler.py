"""`Sampler`: the LM head and the choice of each sequence's next token, both in native kernels."""

from collections import abc
from typing import Any

import numpy as np
import torch

from ..batching.step import Step
from ..layers.transformer import Transformer
from ..ops.plan.collectives import all_gather
from ..ops.plan.sample import SampleOp
from ..ops.plan.sample_batch import PendingSamples, Sample, SampleBatch, SampleSettings
from ..system import huge_pages
from .request import Sequence

MAX_LOGIT_ROWS = 256
"""The maximum number of rows of logits in one step."""
NOT_FINITE = "The logits are not finite: check the weights, or use bf16 or fp32 for fp16"
_UINT64 = (1 << 64) - 1


def random_bits(seed: int, index: int) -> int:
    """Return number `index` of a SplitMix64 stream. It needs no state, so batching and drafts cannot change it."""
    bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _UINT64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _UINT64
    return bits ^ bits >> 31


def random_uniform(seed: int, index: int) -> float:
    return (random_bits(seed, index) >> 11) / (1 << 53)


def sample_settings(
    sequence: Sequence, vocabulary: int, lookahead: abc.Sequence[int] = (), is_guess: bool = False
) -> SampleSettings:
    """Return the settings for the sequence's next token, or for the one that would follow the `lookahead` tokens.

    A guess for a draft has no logprobs, and no token mask, which is the caller's code and may be slow."""
    params, index = sequence.params, sequence.num_generated + len(lookahead)
    changes: dict[str, Any] = {}
    if params.temperature:
        changes["uniform"] = random_uniform(sequence.seed, index)
    if params.has_penalties:
        changes["history"] = np.concatenate([sequence.token_array(), np.array(lookahead, np.int32)])
        changes["prompt_length"] = sequence.prompt_length
    banned_ids = params.banned_first_token_ids if index == 0 else ()
    if index < params.min_new_tokens:
        banned_ids = (*banned_ids, *params.stop_token_ids)
    if banned_ids:
        changes["banned_ids"] = banned_ids
    if sequence.token_mask is not None and not is_guess:
        changes["mask"] = np.zeros(-(-vocabulary // 32), np.int32)
        sequence.token_mask.fill([*sequence.tokens[sequence.prompt_length :], *lookahead], changes["mask"])
    if params.logprobs is not None and not is_guess:
        changes["num_top_logprobs"] = min(params.logprobs, vocabulary)
    return params.fixed_settings._replace(**changes) if changes else params.fixed_settings


def sample_logits(op: SampleOp, logits: torch.Tensor, sequences: abc.Sequence[Sequence]) -> SampleBatch:
    """Choose each sequence's next token from its row of `[rows, vocabulary]` logits that the caller provides."""
    return op.sample(logits, [sample_settings(sequence, logits.shape[1]) for sequence in sequences])


class Sampler:
    """Each step calls `load`, replays a plan, and calls `results`. A plan is a recorded list of kernel launches, like a
    CUDA graph; `record` adds the sampler's launches to it, the first time that a step of its kind runs.

    On a sharded model, every rank takes the tokens of rank 0."""

    def __init__(self, model: Transformer, max_rows: int) -> None:
        assert model.head is not None
        self._model, self._op, device = model, SampleOp(model.target), model.target.device
        with torch.inference_mode(False):
            self.logits = huge_pages.empty((max_rows, model.logits_size), torch.float32, device)
            self._shard_logits = self.logits
            if model.store.ranks.size > 1:
                self._shard_logits = huge_pages.empty((max_rows, model.head.outputs), torch.float32, device)
            self.batch = SampleBatch(max_rows, device)
        self._only_argmax = False

    @property
    def plan_key(self) -> tuple[bool, ...]:
        """What a recorded plan must have in common with the loaded rows, to serve them."""
        return self._only_argmax, *self.batch.optional_kernels

    def load(self, rows: list[SampleSettings], needs_logits: bool = False, is_guess: bool = False) -> None:
        """Set the next step's rows. `needs_logits` says that a caller will read some of `logits`. The logprobs of a
        guess need not be exact."""
        self.batch.load(rows)
        processes_logits, has_logprobs = self.batch.optional_kernels
        # In a purely greedy step, the LM head skips weights of the tokens that cannot win, so their logits are not
        # exact. Anything that changes or reads those logits rules that out.
        reads_logits = needs_logits or (has_logprobs and not is_guess)
        self._only_argmax = not (reads_logits or processes_logits or any(row.temperature for row in rows))

    def record(self, hidden: torch.Tensor, step: Step) -> None:
        """Run the LM head and the sampler on the step's last hidden states, or record them if a plan is being made."""
        model, rows = self._model, min(len(hidden), len(self.logits))
        model.linear(hidden[:rows], model.biased_head, self._shard_logits[:rows], step=step, greedy=self._only_argmax)
        if self._shard_logits is not self.logits:
            all_gather(model.store.ranks, step, self._shard_logits[:rows], self.logits[:rows])
        model.scale_logits(self.logits[:rows], model.spec.logits, step)
        self._op(self.logits[:rows], self.batch, step)

    def results(self) -> list[Sample]:
        """Wait for the step, and return a sample for each row."""
        return self._results_from_rank0(self.batch)

    def download(self) -> PendingSamples:
        """Start copying the results to the host, without waiting for the step. Only for an unsharded model."""
        return self.batch.download()

    def sample(self, logits: torch.Tensor, sequences: abc.Sequence[Sequence]) -> list[Sample]:
        """Sample from logits that a caller has processed. This uses none of the step's buffers, so it needs no lock."""
        return self._results_from_rank0(sample_logits(self._op, logits.to(self.batch.device), sequences))

    def _results_from_rank0(self, batch: SampleBatch) -> list[Sample]:
        if (ranks := self._model.store.ranks).size > 1:
            ranks.broadcast(batch.token_ids[: len(batch.rows)])
        return batch.results()
