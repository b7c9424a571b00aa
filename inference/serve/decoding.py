"""Continues prompts for the server: on the scheduler, or one at a time if the model is not fused."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from ..engine.scheduler import Scheduler
from ..engine.sequence import NOT_FINITE, Request, Rules, Sequence
from ..hf.generation.generate import Generate
from ..ops.plan.sample import Records, SampleOp
from ..runtime.target import Target
from .worker import Listeners


@dataclass(frozen=True)
class Penalties:
    presence: float = 0.0
    frequency: float = 0.0
    """These two count the new tokens, as OpenAI's do."""
    repetition: float = 1.0
    """This counts the prompt too, as transformers' does."""
    bias: dict[int, float] = field(default_factory=dict)

    def applied(self, logits: torch.Tensor, sequence: Sequence) -> torch.Tensor:
        scores = logits.to(torch.float32, copy=True)
        if self.repetition != 1:
            seen = scores[sequence.tokens]
            scores[sequence.tokens] = torch.where(seen < 0, seen * self.repetition, seen / self.repetition)
        changes = dict(self.bias)
        if self.presence or self.frequency:
            for token, times in Counter(sequence.tokens[sequence.prompt_length :]).items():
                changes[token] = changes.get(token, 0) - self.presence - times * self.frequency
        if changes:
            scores[list(changes)] += scores.new_tensor(list(changes.values()))
        return scores


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    rules: Rules
    seed: int
    penalties: Penalties
    logprobs: int | None
    """How many of the likeliest tokens to report beside each chosen one."""

    @property
    def needs_logits(self) -> bool:
        return self.logprobs is not None or self.penalties != Penalties()


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    last: bool
    logprob: float = 0.0
    """By the model's own distribution, before any penalty or temperature."""
    top_ids: Iterable[int] = ()
    top_logprobs: Iterable[float] = ()
    """These two are arrays, since an answer that is not streamed may hold a million tokens until it is sent."""

    @property
    def likeliest(self) -> list[tuple[int, float]]:
        return list(zip(self.top_ids, self.top_logprobs, strict=True))


def _choose(
    job: Completion, sequence: Sequence, logits: torch.Tensor, draw: Callable[[torch.Tensor, Records], Any]
) -> Token:
    """Appends the next token."""
    token = int(draw(job.penalties.applied(logits, sequence)[None], [sequence.record()])[0])
    if token < 0:
        raise FloatingPointError(NOT_FINITE)
    sequence.append(token)
    if job.logprobs is None:
        return Token(token, sequence.done)
    logprobs = logits.float().log_softmax(0).clamp(min=-9999)  # JSON has no infinity.
    values, tokens = logprobs.topk(min(job.logprobs, len(logprobs)))
    return Token(token, sequence.done, logprobs[token].item(), array("i", tokens.tolist()), array("f", values.tolist()))


@dataclass
class _Running:
    job: Completion
    sequence: Sequence
    told: int
    """How many of the sequence's tokens its listener knows."""


class Scheduled:
    def __init__(self, generate: Generate) -> None:
        self._generate, self._runner, self._scheduler = generate, generate.runner, Scheduler(generate.runner)
        self.jobs: dict[int, _Running] = {}

    def add(self, key: int, job: Completion) -> None:
        sequence = self._generate.sequence(job.prompt, replace(job.rules, from_logits=job.needs_logits), job.seed)
        self.jobs[key] = _Running(job, sequence, len(job.prompt))
        self._scheduler.add(Request([sequence], self._runner.layout(seen=False)))

    def cancel(self, key: int) -> None:
        self._scheduler.cancel(self.jobs.pop(key).sequence.request)

    def step(self, listeners: Listeners, arrived: Callable[[], bool]) -> bool:
        stepped = self._scheduler.step(arrived)
        for key, running in list(self.jobs.items()):
            sequence, request = running.sequence, running.sequence.request
            for token in sequence.tokens[running.told :]:
                running.told += 1
                listeners.tell(key, Token(token, sequence.done and running.told == len(sequence.tokens)))
            try:
                while sequence.logits:
                    running.told += 1
                    listeners.tell(key, _choose(running.job, sequence, sequence.logits[0], self._runner.head.draw))
            except FloatingPointError as error:
                request.error = error
            if request.error is not None:
                listeners.tell(key, request.error)
            if sequence.done or request.error is not None:
                self.cancel(key)
        return stepped


class OneByOne:
    """transformers' loop, which knows every kind of cache, is made to take our choice of token."""

    def __init__(self, model: Any, target: Target, first_rank: bool) -> None:
        self._model, self._sample, self._first_rank = model, SampleOp(target), first_rank
        self.jobs: dict[int, Completion] = {}

    def add(self, key: int, job: Completion) -> None:
        self.jobs[key] = job

    def cancel(self, key: int) -> None:
        del self.jobs[key]

    def step(self, listeners: Listeners, arrived: Callable[[], bool]) -> bool:
        key, job = next(iter(self.jobs.items()))
        sequence = Sequence(job.prompt.copy(), job.rules, job.seed)
        ids = torch.tensor([job.prompt], device=self._model.device)

        def force(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            token = _choose(job, sequence, logits[0], self._sample.draw)
            listeners.tell(key, token)
            forced = torch.full_like(logits, -torch.inf)
            forced[0, token.id] = 0
            return forced

        def is_over(ids: torch.Tensor, scores: Any) -> torch.Tensor:
            return torch.tensor([self._first_rank and (sequence.done or key not in listeners)], device=ids.device)

        try:
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=job.rules.new_tokens,
                logits_processor=transformers.LogitsProcessorList([force]),
                stopping_criteria=transformers.StoppingCriteriaList([is_over]),
            )
        except Exception as error:
            listeners.tell(key, error)
        self.cancel(key)
        return True
