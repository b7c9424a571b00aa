"""Continues a stream of prompts of any length, and keeps the engine's continuous batch full meanwhile."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from ...engine.request import Request, Sequence
from ...engine.sampler import MAX_LOGIT_ROWS
from ...engine.shared import MEMORY_POLL_SECONDS, RequestHandle
from .batch import BatchSettings, choose_awaited_tokens
from .generate import Generate
from .processors import TorchProcessors

ROW_ERRORS = (ValueError, MemoryError, FloatingPointError)
"""What one prompt can cause. Any other error ends the stream."""


class Item(NamedTuple):
    key: int
    token_ids: list[int]
    seed: int


Outcome = tuple[Item, list[int] | Exception]
"""A prompt, with its new tokens or what went wrong."""


class _Running(NamedTuple):
    handle: RequestHandle
    unfinished: dict[Sequence, Item]
    processors: list[TorchProcessors]
    lifetime: ExitStack


def continue_prompts(model: Any, groups: Iterator[list[Item]], **options: Any) -> Iterator[Outcome]:
    """Yield each prompt's outcome as soon as it is known. It depends only on the prompt, its seed, and the `options`
    of `generate_batch`. A group is read when the batch begins to drain."""
    owner = Generate.of(model)
    if owner is None or owner.fallback_reason():
        return (_with_generate(model, item, options) for group in groups for item in group)
    return _Stream(owner, BatchSettings(owner, None, options)).run(groups)


class _Stream:
    def __init__(self, owner: Generate, settings: BatchSettings) -> None:
        self._owner, self._settings = owner, settings

    @torch.no_grad()
    def run(self, groups: Iterator[list[Item]], is_retry: bool = False) -> Iterator[Outcome]:
        """Each group is one request, which an error ends. So its halves run again alone, until the cause is found."""
        active: list[_Running] = []
        retries: list[list[Item]] = []
        try:
            while True:
                while not retries and _has_room(active) and (group := next(groups, None)) is not None:
                    yield from self._submit(group, active)
                if not active and not retries:
                    return
                if not active:
                    yield from self.run(iter([retries.pop()]), is_retry=True)
                elif not self._owner.engine.step():
                    time.sleep(MEMORY_POLL_SECONDS)
                for running in list(active):
                    yield from self._collect(running)
                    error, rest = running.handle.request.error, list(running.unfinished.values())
                    if error is not None and not isinstance(error, ROW_ERRORS):
                        raise error
                    if error is not None and is_retry and len(running.processors) == 1:
                        yield from ((item, error) for item in rest)
                    elif error is not None:
                        retries += filter(None, [rest[len(rest) // 2 :], rest[: len(rest) // 2]])
                    if error is not None or not rest:
                        active.remove(running)
                        running.lifetime.close()
        finally:
            for running in active:
                running.lifetime.close()

    def _submit(self, group: list[Item], active: list[_Running]) -> Iterator[Outcome]:
        """Start the group's prompts, and yield those that are refused."""
        items, processors, (adapter,) = {}, [], self._owner.adapters(1)
        for item in group:
            try:
                (sequence,), own_processors = self._settings.sequences(
                    item.token_ids, "the prompt", [item.seed], adapter
                )
            except ValueError as error:
                yield item, error
            else:
                items[sequence] = item
                processors.append(own_processors)
        if items:
            request, lifetime = Request(items, self._owner.runner.model.internal_cache_layout), ExitStack()
            active.append(
                _Running(lifetime.enter_context(self._owner.engine.submit(request)), items, processors, lifetime)
            )

    def _collect(self, running: _Running) -> Iterator[Outcome]:
        handle = running.handle
        if handle.request.error is None:
            choose_awaited_tokens(self._owner.runner, handle, running.processors)
        for output in handle.take_outputs():
            if output.finish_reason in ("stop", "length"):
                sequence = handle.request.sequences[output.sequence_index]
                yield running.unfinished.pop(sequence), sequence.tokens[sequence.prompt_length :]


def _has_room(active: list[_Running]) -> bool:
    return sum(len(running.unfinished) for running in active) <= MAX_LOGIT_ROWS // 2


def _with_generate(model: Any, item: Item, options: dict[str, Any]) -> Outcome:
    ids = torch.tensor([item.token_ids], device=model.device)
    torch.manual_seed(item.seed)
    try:
        return item, model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
    except ROW_ERRORS as error:
        return item, error
