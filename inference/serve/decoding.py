"""Continues prompts for the server: on the model's engine, or one at a time if the model is not fused."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ..engine.request import Prompt, Request, SamplingParams, Sequence, StepOutput
from ..engine.sampler import NOT_FINITE, sample_logits
from ..engine.shared import RequestHandle
from ..hf.generation.generate import Generate
from ..ops.plan.sample import SampleOp
from ..runtime.target import Target
from .worker import Listeners


@dataclass(frozen=True)
class Completion:
    """A job whose listener is told a `StepOutput` for each token. Its choices are numbered prompt after prompt."""

    prompts: list[list[int]]
    params: list[SamplingParams]
    """One for each prompt."""
    seeds: list[list[int]]
    """For each prompt, the seed of each of its choices."""


class EngineDecoding:
    """Each job is one request to the engine, so its choices share their prompts and take turns with other jobs."""

    def __init__(self, generate: Generate) -> None:
        self._generate, self._adapter = generate, generate.adapters(1)[0]
        self.jobs: dict[int, tuple[RequestHandle, ExitStack]] = {}

    def add(self, key: int, job: Completion) -> None:
        sequences = []
        for token_ids, params, seeds in zip(job.prompts, job.params, job.seeds, strict=True):
            sequences += self._generate.sequences(token_ids, params, seeds, self._adapter)
        request, lifetime = Request(sequences, self._generate.runner.model.internal_cache_layout), ExitStack()
        self.jobs[key] = lifetime.enter_context(self._generate.engine.submit(request)), lifetime

    def cancel(self, key: int, choice: int | None = None) -> None:
        handle, lifetime = self.jobs[key]
        if choice is None:
            del self.jobs[key]
            lifetime.close()
        else:
            handle.abort([handle.request.sequences[choice]])

    def step(self, listeners: Listeners, has_arrivals: Callable[[], bool]) -> bool:
        stepped = self._generate.engine.step(has_arrivals)
        for key, (handle, _) in list(self.jobs.items()):
            is_over = handle.request.finished or handle.request.error is not None
            for output in handle.take_outputs():
                listeners.tell(key, output)
            if is_over:
                if handle.request.error is not None:
                    listeners.tell(key, handle.request.error)
                self.cancel(key)
        return stepped


class StockLoopDecoding:
    """transformers' loop, which knows every kind of cache, is made to take our sampler's tokens."""

    def __init__(self, model: Any, target: Target, first_rank: bool) -> None:
        self._model, self._sample_op, self._first_rank = model, SampleOp(target), first_rank
        self.jobs: dict[int, dict[int, Sequence]] = {}
        """For each job, its unfinished choices by their indices."""

    def add(self, key: int, job: Completion) -> None:
        prompts = zip(map(Prompt, job.prompts), job.params, job.seeds, strict=True)
        self.jobs[key] = dict(
            enumerate(Sequence(prompt, params, seed) for prompt, params, seeds in prompts for seed in seeds)
        )

    def cancel(self, key: int, choice: int | None = None) -> None:
        if choice is not None:
            self.jobs[key].pop(choice, None)
        if choice is None or not self.jobs[key]:
            del self.jobs[key]

    def step(self, listeners: Listeners, has_arrivals: Callable[[], bool]) -> bool:
        """Generate the next choice of the oldest job, to its end."""
        key = next(iter(self.jobs))
        choice, sequence = next(iter(self.jobs[key].items()))
        ids = torch.tensor([sequence.tokens], device=self._model.device)

        def force_our_token(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            (sample,) = sample_logits(self._sample_op, logits, [sequence]).results()
            if sample.token_id < 0:
                raise FloatingPointError(NOT_FINITE)
            sequence.append(sample.token_id)
            listeners.tell(key, StepOutput(choice, *sample, sequence.finish_reason))
            forced = torch.full_like(logits, -torch.inf)
            forced[0, sample.token_id] = 0
            return forced

        def is_over(ids: torch.Tensor, scores: Any) -> torch.Tensor:
            over = bool(sequence.finish_reason) or not listeners.wants(key, choice)
            return torch.tensor([self._first_rank and over], device=ids.device)

        try:
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=sequence.params.max_new_tokens,
                logits_processor=transformers.LogitsProcessorList([force_our_token]),
                stopping_criteria=transformers.StoppingCriteriaList([is_over]),
            )
        except Exception as error:
            listeners.tell(key, error)
        self.cancel(key, choice)
        return True
