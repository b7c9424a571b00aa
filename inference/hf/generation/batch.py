"""transformers' `generate_batch`, on our scheduler. Each prompt is continued as `generate` would continue it alone."""

import copy
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ... import terminal
from ...engine.runner import Runner
from ...engine.sequence import NOT_FINITE, Request, Rules
from ...ops.plan.sample import random_bits
from ...runtime.graph import draw_seed
from ..patching.replacement import Replacement
from .generate import Generate
from .rules import Choice
from .sampling import Wait


class GenerateBatch(Replacement):
    collective = True

    def __init__(self, module: Any, runner: Runner) -> None:
        super().__init__(module, runner, "generate_batch")

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        owner = Generate.of(self.module)
        if owner is None or owner.fallback_reason():
            return self.stock(*args, **kwargs)
        given = self.__signature__.bind(*args, **kwargs).arguments
        config = self._config(given.get("generation_config"), given.get("kwargs", {}))
        with_logprobs = getattr(given.get("continuous_batching_config"), "return_logprobs", False)
        config.return_dict_in_generate, config.output_scores, config.output_logits = with_logprobs, True, False

        rows: list[_Row] = []
        seed = draw_seed(self.runner.device) if config.do_sample else 0
        for index, prompt in enumerate(given["inputs"]):
            name, tokens = f"req_{index}", _checked(owner, prompt, index)
            for each in [*(f"{name}__child#{child}" for child in range(config.num_return_sequences - 1)), name]:
                output = GenerationOutput(each, tokens, timestamps=[] if given.get("record_timestamps") else None)
                rows.append(_Row(owner, config, output, random_bits(seed, len(rows))))
        request = Request((row.sequence for row in rows), self.runner.layout(seen=False), together=False)
        bar = terminal.progress_bar("generate_batch", len(rows)) if given.get("progress_bar") else nullcontext()
        with torch.no_grad(), owner.callers.running(request) as wait, bar as advance:
            _follow(request, rows, wait, advance)
        return {row.output.request_id: row.output for row in rows}

    def _config(self, given: Any, options: dict[str, Any]) -> Any:
        """Resolved as `generate` does, but with no default length."""
        model = self.module
        config, others = model._prepare_generation_config(given, **options)
        model._prepare_special_tokens(config, True, self.runner.device)
        if not (options.get("max_length") or getattr(given, "max_length", None) or model.generation_config.max_length):
            config.max_length = None
        # `generate(cache_implementation="paged")` passes its inputs on a second time.
        mask, _ = others.pop("attention_mask", None), others.pop("input_ids", None)
        refused = [name for name, value in others.items() if value is not None and value is not False]
        refused += ["padding"] * (mask is not None and not mask.all()) + ["num_beams"] * (config.num_beams > 1)
        if refused := refused + [name for name in ("stop_strings", "max_time") if getattr(config, name)]:
            raise ValueError(f"generate_batch takes no {', '.join(refused)}: use generate")
        return config


def _checked(owner: Generate, prompt: Any, index: int) -> list[int]:
    ids = torch.as_tensor(prompt, device="cpu")
    if ids.dim() != 1 or not len(ids):
        raise ValueError(f"inputs[{index}] must be a list of at least one token id")
    owner.runner.check_ids(ids)
    owner.runner.model.check_token(int(ids[-1]), owner.first_position + len(ids) - 1)
    return ids.tolist()


class _Row:
    def __init__(self, owner: Generate, config: Any, output: Any, seed: int) -> None:
        self.output, self._runner, self._began = output, owner.runner, -1.0
        model, device, length, config = owner.module, owner.runner.device, len(output.prompt_ids), copy.copy(config)
        whole = config.max_length or getattr(model.config, "max_position_embeddings", 0) or sys.maxsize
        room = owner.runner.model.position_limit - owner.first_position - length + 1
        if not config.max_new_tokens and length >= whole:
            limit = f"max_length={whole}" if config.max_length else f"the model's {whole:,} positions"
            raise ValueError(f"A prompt of {length:,} tokens leaves no room for a new one within {limit}")
        most = min(config.max_new_tokens or whole - length, room)
        config.max_length = length + most
        processors = model._get_logits_processor(
            config, length, torch.tensor([output.prompt_ids], device=device), device=device
        )
        self._choice = choice = Choice(processors, config)
        ends = frozenset(() if config._eos_token_tensor is None else config._eos_token_tensor.tolist())
        rules = Rules(most, choice.sampling, choice.banned_until - length, ends, choice.needs_logits)
        self.sequence = owner.sequence(output.prompt_ids, rules, seed)

    def has_news(self) -> bool:
        return bool(self.sequence.logits) or self.sequence.made > len(self.output.generated_tokens)

    def update(self) -> bool:
        """Returns whether it has finished."""
        sequence, output, now = self.sequence, self.output, time.perf_counter()
        while sequence.logits:
            self._choose()
        done = sequence.done  # Before the tokens are read, since another thread may add the last.
        new = sequence.tokens[sequence.prompt_length + len(output.generated_tokens) :]
        output.generated_tokens += new
        if output.timestamps is not None:
            output.timestamps += [now] * len(new)
        self._began = now if self._began < 0 else self._began
        if done:
            output.status, output.lifespan = RequestStatus.FINISHED, (self._began, now)
        return done

    def _choose(self) -> None:
        sequence, choice = self.sequence, self._choice
        scores = choice.process(torch.tensor([sequence.tokens], device=self._runner.device), sequence.logits[0][None])
        (token,) = self._runner.head.draw(scores, [sequence.record()])
        if token < 0:
            raise FloatingPointError(NOT_FINITE)
        if choice.scores:
            self.output.logprobs.append(choice.scores[0][0].log_softmax(0)[token].item())
            choice.scores = ()
        sequence.append(token)


def _follow(request: Request, rows: list[_Row], wait: Wait, advance: Any) -> None:
    """Looks only at the rows that are running, which are few beside those that may be waiting."""
    running: list[_Row] = []
    begun = 0

    def admitted() -> int:
        return len(rows) - len(request.waiting)

    while running or begun < len(rows):
        wait(lambda: admitted() > begun or any(row.has_news() for row in running))  # noqa: B023
        if request.error is not None:
            raise request.error
        new = rows[begun : admitted()]
        running, begun = running + new, begun + len(new)
        before, running = len(running), [row for row in running if not row.update()]
        if advance is not None:
            advance(before - len(running))
