"""transformers' `generate_batch`, on our scheduler. Each prompt is continued as `generate` would continue it alone."""

import copy
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ... import terminal
from ...batching.adapters import Adapter
from ...engine.request import Request, SamplingParams, Sequence, StepOutput
from ...engine.runner import Runner
from ...engine.sampler import random_bits
from ...engine.shared import RequestHandle
from ...runtime.graph import draw_seed
from ..patching.replacement import Replacement
from .generate import Generate
from .params import split_processors
from .processors import TorchProcessors, sample_scores
from .structured import GrammarProcessor, NewMask, mask_maker, requested_format


class GenerateBatch(Replacement):
    collective = True

    def __init__(self, module: Any, runner: Runner) -> None:
        super().__init__(module, runner, "generate_batch")

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        owner = Generate.of(self.module)
        if owner is None or owner.fallback_reason():
            if requested_format(kwargs, args[1] if len(args) > 1 else kwargs.get("generation_config")) is not None:
                raise ValueError("generate_batch takes response_format only while the model is fused: use generate")
            return self.stock(*args, **kwargs)
        arguments = self.__signature__.bind(*args, **kwargs).arguments
        with_logprobs = getattr(arguments.get("continuous_batching_config"), "return_logprobs", False)
        settings = BatchSettings(owner, arguments.get("generation_config"), arguments.get("kwargs", {}), with_logprobs)
        config = settings.config

        rows: list[_Row] = []
        seed, copies = draw_seed(self.runner.device) if config.do_sample else 0, config.num_return_sequences
        prompts = list(arguments["inputs"])
        for index, (prompt, adapter) in enumerate(zip(prompts, owner.adapters(len(prompts)), strict=True)):
            seeds = [random_bits(seed, len(rows) + child) for child in range(copies)]
            sequences, processors = settings.sequences(prompt, f"inputs[{index}]", seeds, adapter)
            names = [*(f"req_{index}__child#{child}" for child in range(copies - 1)), f"req_{index}"]
            for name, sequence in zip(names, sequences, strict=True):
                output = GenerationOutput(
                    name, sequence.prompt.token_ids, timestamps=[] if arguments.get("record_timestamps") else None
                )
                rows.append(_Row(sequence, processors, output))
        request = Request((row.sequence for row in rows), self.runner.model.internal_cache_layout)
        bar = terminal.progress_bar("generate_batch", len(rows)) if arguments.get("progress_bar") else nullcontext()
        with torch.no_grad(), owner.engine.submit(request) as handle, bar as advance:
            self._collect(handle, rows, advance)
        return {row.output.request_id: row.output for row in rows}

    def _collect(self, handle: RequestHandle, rows: list["_Row"], advance: Callable[[int], object] | None) -> None:
        unfinished, processors = len(rows), [row.processors for row in rows]
        while unfinished:
            for output in handle.next_outputs():
                rows[output.sequence_index].record(output)
                if output.finish_reason:
                    unfinished -= 1
                    if advance is not None:
                        advance(1)
            choose_awaited_tokens(self.runner, handle, processors)
            if handle.request.error is not None:
                raise handle.request.error


class BatchSettings:
    """Turns the options of `generate_batch` into the sequences of each prompt."""

    def __init__(self, owner: Generate, passed: Any, options: dict[str, Any], with_logprobs: bool = False) -> None:
        """`passed` is the call's generation config, if it has one."""
        response_format, tokenizer = requested_format(options, passed), options.get("tokenizer")
        options = {name: value for name, value in options.items() if name not in ("response_format", "tokenizer")}
        self._owner, self._with_logprobs, self.config = owner, with_logprobs, _config(owner, passed, options)
        self._new_mask = mask_maker(owner.module, response_format, tokenizer, self.config.eos_token_id)

    def sequences(
        self, prompt: Any, name: str, seeds: list[int], adapter: Adapter | None
    ) -> tuple[list[Sequence], TorchProcessors]:
        """Return a sequence for each seed, and the processors that run in torch. Errors call the prompt `name`."""
        token_ids = _checked(self._owner, prompt, name)
        params, processors = _settings(self._owner, self.config, token_ids, self._with_logprobs, self._new_mask)
        return self._owner.sequences(token_ids, params, seeds, adapter), processors


def choose_awaited_tokens(runner: Runner, handle: RequestHandle, processors: list[TorchProcessors]) -> None:
    """Sample for the sequences that wait with their logits. `processors` has an item for each of the request's."""
    for sequence in handle.awaiting_tokens():
        ids = torch.tensor([sequence.tokens], device=runner.device)
        scores = processors[sequence.index](ids, sequence.logits[0][None])
        handle.append({sequence: sample_scores(runner.sampler, scores, [sequence])[0]})


def _config(owner: Generate, passed: Any, options: dict[str, Any]) -> Any:
    """Resolve the generation config as `generate` does, but with no default length."""
    model = owner.module
    config, others = model._prepare_generation_config(passed, **options)
    model._prepare_special_tokens(config, True, owner.runner.device)
    if not (options.get("max_length") or getattr(passed, "max_length", None) or model.generation_config.max_length):
        config.max_length = None
    # `generate(cache_implementation="paged")` passes its inputs on a second time.
    mask, _ = others.pop("attention_mask", None), others.pop("input_ids", None)
    refused = [name for name, value in others.items() if value is not None and value is not False]
    refused += ["padding"] * (mask is not None and not mask.all()) + ["num_beams"] * (config.num_beams > 1)
    if refused := refused + [name for name in ("stop_strings", "max_time") if getattr(config, name)]:
        raise ValueError(f"generate_batch takes no {', '.join(refused)}: use generate")
    return config


def _checked(owner: Generate, prompt: Any, name: str) -> list[int]:
    ids = torch.as_tensor(prompt, device="cpu")
    if ids.dim() != 1 or not len(ids):
        raise ValueError(f"{name} must be a list of at least one token id")
    owner.runner.check_ids(ids)
    owner.runner.model.check_token(int(ids[-1]), owner.first_position + len(ids) - 1)
    owner.check_is_text(token_ids := ids.tolist(), name)
    return token_ids


def _settings(
    owner: Generate, config: Any, token_ids: list[int], with_logprobs: bool, new_mask: NewMask | None
) -> tuple[SamplingParams, TorchProcessors]:
    model, runner, length, config = owner.module, owner.runner, len(token_ids), copy.copy(config)
    max_length = (
        config.max_length or getattr(model.config.get_text_config(), "max_position_embeddings", 0) or sys.maxsize
    )
    if not config.max_new_tokens and length >= max_length:
        limit = f"max_length={max_length}" if config.max_length else f"the model's {max_length:,} positions"
        raise ValueError(f"A prompt of {length:,} tokens leaves no room for a new one within {limit}")
    positions_left = runner.model.position_limit - owner.first_position - length + 1
    params = SamplingParams(
        min(config.max_new_tokens or max_length - length, positions_left),
        temperature=float(bool(config.do_sample)),
        stop_token_ids=frozenset(() if config._eos_token_tensor is None else config._eos_token_tensor.tolist()),
        logprobs=0 if with_logprobs else None,
    )
    config.max_length = length + params.max_new_tokens
    ids = torch.tensor([token_ids], device=runner.device)
    grammar = transformers.LogitsProcessorList([GrammarProcessor(new_mask)] if new_mask else [])
    processors = model._get_logits_processor(config, length, ids, logits_processor=grammar, device=runner.device)
    # transformers reports log probabilities after all processors, so the sampler must be given those scores.
    return split_processors(processors, params, length, [0], runner.model.logits_size, keep_in_torch=with_logprobs)


@dataclass
class _Row:
    sequence: Sequence
    processors: TorchProcessors
    output: Any
    started: float | None = None

    def record(self, step: StepOutput) -> None:
        output, now = self.output, time.perf_counter()
        self.started = self.started or now
        output.generated_tokens.append(step.token_id)
        if step.logprobs is not None:
            output.logprobs.append(step.logprobs.logprob)
        if output.timestamps is not None:
            output.timestamps.append(now)
        if step.finish_reason:
            output.status, output.lifespan = RequestStatus.FINISHED, (self.started, now)
