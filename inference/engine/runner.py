"""Runs a transformer over a batch, a chunk of tokens at a time, by replaying recorded plans."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch

from ..layers.transformer import Transformer
from ..ops.sample import SampleOp
from ..runtime import memory
from ..runtime.batch import Batch, in_one_row
from ..runtime.kv_cache import KVCache
from ..runtime.step import POSITION, CacheView, Table
from .program import Program


class Runner:
    """Threads take turns, a chunk or a decode step at a time; caches belong to the callers."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.device, self.dtype = model.storage.device, model.storage.dtype
        # Enough tokens to be bound by arithmetic, and few enough for the arena to stay small.
        self.chunk = 512 if self.device.type == "cpu" else 4096
        self._sample = SampleOp(model.config)
        self._programs: dict[int, Program] = {}
        self._lock = threading.RLock()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The weights never change, so copies of a model share them.

    def release(self) -> None:
        """Frees the arenas and plans. They are made again if needed."""
        with self._lock:
            self._programs.clear()

    @contextmanager
    def program(self, tokens: int) -> Iterator[Program]:
        """The sole use of a program with room for `tokens`."""
        with self._lock, self._plain_arithmetic():
            capacity = 1 << (tokens - 1).bit_length() if tokens <= self.chunk else tokens
            program = self._programs.get(capacity) or Program(self.model, self._sample, capacity)
            if capacity <= self.chunk:
                self._programs[capacity] = program
            try:
                yield program
            finally:
                program.arena.step.release()

    @contextmanager
    def _plain_arithmetic(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def forward(
        self,
        batch: Batch,
        cache: KVCache | None,
        embeddings: torch.Tensor | None = None,
        states: list[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """The last hidden states, `[rows, length, width]`, with zeros at skipped padding. The empty list `states`,
        if given, receives each block's input."""
        self.model.check_tables(batch.table)
        view = self._reserve(batch, cache)
        result = self._output(batch, self.model.words.inputs)
        if states is not None:
            states += [self._output(batch, self.model.config.hidden_size) for _ in self.model.blocks]
        self.run(batch, view, partial(_scatter, batch, result), embeddings, states)
        if cache is not None:
            cache.commit(batch.past + batch.length)
        return result

    def run(
        self,
        batch: Batch,
        cache: CacheView | None,
        collect: Callable[[Table, torch.Tensor], None],
        embeddings: torch.Tensor | None = None,
        states: list[torch.Tensor] | None = None,
    ) -> None:
        """Gives `collect` the tokens of each chunk and their last hidden states, which it must copy."""
        length = int(batch.table[:, POSITION].max(initial=0)) + 1
        for table in batch.chunks(self.chunk, whole_sequences=cache is None or not batch.causal):
            with self.program(len(table)) as program:
                arena = program.arena
                if cache is None:
                    self.model.load(arena, in_one_row(table), arena.passing_cache, length)
                else:
                    self.model.load(arena, table, cache, length, batch.dense)
                if embeddings is not None:
                    arena.outer[: len(table)] = embeddings.flatten(0, 1)[batch.places(table)]
                if states is not None:
                    self.model(arena, partial(_scatter_next, batch, iter(states), table))
                elif batch.dense is not None:
                    self.model(arena)
                else:
                    program.body()
                collect(table, arena.outer[: len(table)])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The LM head, on `[..., width]`."""
        head = self.model.head
        assert head is not None
        if hidden.dim() == 0 or hidden.shape[-1] != head.inputs:
            raise ValueError(f"The LM head takes {head.inputs} features, not shape {list(hidden.shape)}")
        result = memory.empty((*hidden.shape[:-1], head.outputs), self.dtype, self.device)
        rows, outputs = hidden.reshape(-1, head.inputs), result.view(-1, head.outputs)
        wide = None
        if self.dtype != torch.float32:
            wide = memory.empty((min(len(rows), self.chunk), head.outputs), torch.float32, self.device)
        with self._plain_arithmetic():
            for x, out in zip(rows.split(self.chunk), outputs.split(self.chunk), strict=True):
                self.model.linear(x.float().contiguous(), head, out if wide is None else wide[: len(x)])
                if wide is not None:
                    out.copy_(wide[: len(x)])
        return result

    def _reserve(self, batch: Batch, cache: KVCache | None) -> CacheView | None:
        end = batch.past + batch.length
        if cache is None:
            if batch.dense is None:
                return None
            shared = KVCache.empty(1).reserve(self.model.cache_shape, batch.rows, end)
            return CacheView(shared.layers * len(self.model.blocks))
        view = cache.reserve(self.model.cache_shape, batch.rows, end)
        if batch.skips_padding:  # A later pass with a dense mask reads these slots, and 0 * NaN is NaN.
            for layer in view.layers:
                for part in layer:
                    part[:, :, batch.past : end] = 0
        return view

    def _output(self, batch: Batch, width: int) -> torch.Tensor:
        result = memory.empty((batch.rows, batch.length, width), self.dtype, self.device)
        return result.zero_() if batch.skips_padding else result


def _scatter(batch: Batch, output: torch.Tensor, table: Table, values: torch.Tensor) -> None:
    places, rows = batch.places(table), output.flatten(0, 1)
    if batch.skips_padding:
        rows[places] = values[: len(table)].to(output.dtype)
    else:
        rows.narrow(0, int(places[0]), len(table)).copy_(values[: len(table)])


def _scatter_next(batch: Batch, outputs: Iterator[torch.Tensor], table: Table, values: torch.Tensor) -> None:
    _scatter(batch, next(outputs), table, values)
