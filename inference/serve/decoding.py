"""Continues prompts for the server: on the model's engine, or one at a time if the model is not fused."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from ..batching.adapters import Adapter
from ..engine.request import Prompt, Request, SamplingParams, Sequence, StepOutput
from ..engine.sampler import NOT_FINITE, sample_logits
from ..engine.shared import RequestHandle
from ..hf.generation.generate import Generate
from ..hf.grammar import Grammar
from ..ops.plan.sample import SampleOp
from ..runtime.target import Target
from ..system.cooperative import pause
from .worker import Listeners

CompileGrammar = Callable[[str], Grammar]


@dataclass(frozen=True)
class Completion:
    """A job whose listener is told a `StepOutput` for each token. Its choices are numbered prompt after prompt."""

    prompts: list[Prompt]
    params: list[SamplingParams]
    """One for each prompt."""
    seeds: list[list[int]]
    """For each prompt, the seed of each of its choices."""
    adapter: str | None = None
    grammar: str | None = None
    """The adapter's name and the grammar's text stand for objects that each rank has of its own."""
    media: dict[str, torch.Tensor] = field(default_factory=dict)
    """The processor's output for a prompt with images, if the model is not fused."""

    def sequences(self, compile_grammar: CompileGrammar, adapter: Adapter | None = None) -> list[Sequence]:
        new_mask = None if self.grammar is None else compile_grammar(self.grammar).new_mask
        sequences = []
        for prompt, params, seeds in zip(self.prompts, self.params, self.seeds, strict=True):
            prompt, params = replace(prompt, adapter=adapter), replace(params, new_token_mask=new_mask)
            sequences += [Sequence(prompt, params, seed) for seed in seeds]
        return sequences


class EngineDecoding:
    """Each job is one request to the engine, so its choices share their prompts and take turns with other jobs."""

    def __init__(
        self,
        generate: Generate,
        adapters: Mapping[str | None, Adapter | None],
        compile_grammar: CompileGrammar,
        may_pause: bool,
    ) -> None:
        self._generate, self._adapters, self._compile_grammar = generate, adapters, compile_grammar
        self._between_layers = pause if may_pause else None
        self.jobs: dict[int, tuple[RequestHandle, ExitStack]] = {}

    def add(self, key: int, job: Completion) -> None:
        sequences = job.sequences(self._compile_grammar, self._adapters[job.adapter])
        for sequence in sequences:
            sequence.drafter = self._generate.new_drafter()
        request, lifetime = Request(sequences, self._generate.runner.model.internal_cache_layout), ExitStack()
        self.jobs[key] = lifetime.enter_context(self._generate.engine.submit(request)), lifetime

    def cancel(self, key: int, choice: int | None = None) -> None:
        handle, lifetime = self.jobs[key]
        if choice is None:
            del self.jobs[key]
            lifetime.close()
        else:
            handle.abort([handle.request.sequences[choice]])

    def step(self, listeners: Listeners) -> bool:
        stepped = self._generate.engine.step(self._between_layers)
        for key, (handle, _) in list(self.jobs.items()):
            is_over = handle.request.finished or handle.request.error is not None
            for output in handle.take_outputs():
                listeners.tell(key, output)
            if is_over:
                if handle.request.error is not None:
                    listeners.tell(key, handle.request.error)
                self.cancel(key)
        return stepped


@dataclass(frozen=True)
class ImagePrompt:
    """A job whose listener is told the `Prompt` that holds the features of these images."""

    inputs: dict[str, torch.Tensor]
    adapter: str | None
    cache_salt: str


class ImageEncoding:
    """Runs the vision tower. It is a service of its own, so that the model's other requests go on decoding."""

    def __init__(self, generate: Generate, peft_names: Mapping[str | None, str]) -> None:
        self._generate, self._peft_names = generate, peft_names
        self.jobs: dict[int, ImagePrompt] = {}

    def add(self, key: int, job: ImagePrompt) -> None:
        self.jobs[key] = job

    def cancel(self, key: int, choice: int | None = None) -> None:
        del self.jobs[key]

    def step(self, listeners: Listeners) -> bool:
        key, job = next(iter(self.jobs.items()))
        try:
            listeners.tell(
                key, self._generate.media_prompt(job.inputs, self._peft_names.get(job.adapter), job.cache_salt)
            )
        except Exception as error:
            listeners.tell(key, error)
        self.jobs.pop(key, None)
        return True


class StockLoopDecoding:
    """transformers' loop, which knows every kind of cache, is made to take our sampler's tokens."""

    def __init__(self, model: Any, target: Target, compile_grammar: CompileGrammar) -> None:
        self._model, self._sample_op, self._compile_grammar = model, SampleOp(target), compile_grammar
        self.jobs: dict[int, tuple[dict[int, Sequence], dict[str, torch.Tensor]]] = {}
        """For each job, its unfinished choices by their indices, and its media."""

    def add(self, key: int, job: Completion) -> None:
        self.jobs[key] = dict(enumerate(job.sequences(self._compile_grammar))), job.media

    def cancel(self, key: int, choice: int | None = None) -> None:
        choices, _ = self.jobs[key]
        for index in list(choices) if choice is None else [choice]:
            if sequence := choices.pop(index, None):
                sequence.aborted = True
        if not choices:
            del self.jobs[key]

    def step(self, listeners: Listeners) -> bool:
        """Generate the next choice of the oldest job, to its end."""
        key, (choices, media) = next(iter(self.jobs.items()))
        choice, sequence = next(iter(choices.items()))
        ids = torch.tensor([sequence.tokens], device=self._model.device)
        inputs = {name: value.to(ids.device) for name, value in media.items()}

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
            pause()
            return torch.tensor([bool(sequence.finish_reason)], device=ids.device)

        try:
            self._model.generate(
                **inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
                max_new_tokens=sequence.params.max_new_tokens,
                logits_processor=transformers.LogitsProcessorList([force_our_token]),
                stopping_criteria=transformers.StoppingCriteriaList([is_over]),
            )
        except Exception as error:
            listeners.tell(key, error)
        if key in self.jobs:
            self.cancel(key, choice)
        return True
