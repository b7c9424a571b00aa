"""transformers' `generate_batch`, on our scheduler. Each prompt is continued as `generate` would continue it alone."""

import sys
import time
from contextlib import nullcontext
from typing import Any

import torch
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ... import terminal
from ...engine.drafters import Lookup
from ...engine.runner import Runner
from ...engine.sequence import NOT_FINITE, Request, Rules, Sequence
from ...ops.plan.sample import random_bits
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
        if owner is None or owner.obstacle():
            return self.stock(*args, **kwargs)
        given = self.__signature__.bind(*args, **kwargs).arguments
        config, _ = self.module._prepare_generation_config(given.get("generation_config"), **given.get("kwargs", {}))
        self.module._prepare_special_tokens(config, True, self.runner.device)
        if config.num_beams > 1 or config.stop_strings or config.max_time:
            raise ValueError("generate_batch takes no num_beams, stop_strings or max_time: use generate")
        with_logprobs = getattr(given.get("continuous_batching_config"), "return_logprobs", False)
        config.return_dict_in_generate, config.output_scores, config.output_logits = with_logprobs, True, False

        rows: list[_Row] = []
        seed = int(torch.randint(1 << 62, (), device=self.runner.device)) if config.do_sample else 0
        for index, prompt in enumerate(given["inputs"]):
            name, tokens = f"req_{index}", self._checked(prompt, index)
            for each in [*(f"{name}__child#{child}" for child in range(config.num_return_sequences - 1)), name]:
                output = GenerationOutput(each, tokens, timestamps=[] if given.get("record_timestamps") else None)
                rows.append(_Row(self.module, self.runner, config, output, random_bits(seed, len(rows))))
        request = Request((row.sequence for row in rows), self.runner.layout(seen=False), together=False)
        bar = terminal.progress_bar("generate_batch", len(rows)) if given.get("progress_bar") else nullcontext()
        with torch.no_grad(), owner.callers.running(request) as wait, bar as advance:
            _follow(request, rows, wait, advance)
        return {row.output.request_id: row.output for row in rows}

    def _checked(self, prompt: Any, index: int) -> list[int]:
        ids = torch.as_tensor(prompt, device="cpu")
        if ids.dim() != 1 or not len(ids):
            raise ValueError(f"inputs[{index}] must be a list of at least one token id")
        self.runner.check_ids(ids)
        self.runner.model.check_token(int(ids[-1]), len(ids) - 1)
        return ids.tolist()


class _Row:
    def __init__(self, model: Any, runner: Runner, config: Any, output: Any, seed: int) -> None:
        self.output, self._runner, self._began = output, runner, -1.0
        length = len(output.prompt_ids)
        self._choice = choice = Choice(model._get_logits_processor(config, length, device=runner.device), config)
        wanted = config.max_new_tokens or (getattr(model.config, "max_position_embeddings", 0) or sys.maxsize) - length
        most = max(min(wanted, runner.model.position_limit - length + 1), 1)
        ends = frozenset(() if config._eos_token_tensor is None else config._eos_token_tensor.tolist())
        rules = Rules(most, choice.sampling, choice.banned_until - length, ends, choice.needs_logits)
        self.sequence = Sequence(
            output.prompt_ids.copy(), rules, seed, drafter=Lookup() if runner.config.speculate else None
        )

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
