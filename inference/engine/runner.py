"""Runs a transformer over a batch, a chunk of tokens at a time, by replaying recorded plans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from ..config import Execution
from ..layers.transformer import Transformer
from ..ops.plan.projection import Projection
from ..ops.plan.sample import SampleOp, Sampling
from ..runtime import budget, huge_pages, threads
from ..runtime.abi import TOKEN
from ..runtime.batch import Batch, in_one_row, integers
from ..runtime.graph import StreamOrder
from ..runtime.kv_cache import CacheShape, KVCache
from ..runtime.step import CacheView, Integers, Table, extremes
from .bucket import Bucket


class Runner:
    """One thread at a time runs a chunk or a decode step; caches belong to the callers."""

    def __init__(self, model: Transformer, config: Execution) -> None:
        self.model, self.config = model, config
        self.device, self.dtype = model.target.device, model.store.precision.dtype
        # Enough tokens to be bound by arithmetic, and few enough for the arena to stay small.
        self.chunk = 512 if self.device.type == "cpu" else 4096
        self.ranks = model.store.ranks
        self._device_type = self.device.type
        self._sample = SampleOp(model.target)
        self._head = None if model.head is None else Projection(model.head, model.linear)
        self._arena_row_bytes = 4 * (5 * model.stack.hidden_size + sum(dict(sorted(model.buffers_needed)).values()))
        self._buckets: dict[int, Bucket] = {}
        self._lock = threads.fork_safe_lock()
        self._streams = StreamOrder(self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The weights never change, so copies of a model share them.

    def release(self) -> None:
        """Frees the arenas and plans. They are made again if needed."""
        with self._lock:
            self._streams.finish()
            self._buckets.clear()

    @contextmanager
    def bucket(self, tokens: int) -> Iterator[Bucket]:
        """The sole use of a bucket with room for `tokens`."""
        with self._lock, _no_grad(), self._no_autocast():
            self._streams.enqueue()
            capacity = 1 << (tokens - 1).bit_length() if tokens <= self.chunk else tokens
            bucket = self._buckets.get(capacity) or Bucket(
                self.model, self._sample, capacity, self.config.enable_cuda_graph
            )
            if capacity <= self.chunk:
                self._buckets[capacity] = bucket
            try:
                with self.ranks.unbroken():
                    yield bucket
            finally:
                bucket.arena.step.release()

    def _no_autocast(self) -> AbstractContextManager[Any]:
        kind = self._device_type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()

    def check_ids(self, ids: torch.Tensor) -> None:
        """Also that there is room for their table, which is the first thing that grows with a request."""
        self.check_count(ids.numel())
        self.model.check_ids(integers("input_ids", ids))

    def check_count(self, tokens: int) -> None:
        if tokens > self.chunk:
            width = self.model.embed_tokens.inputs * self.dtype.itemsize
            budget.require(tokens * TOKEN.itemsize, torch.device("cpu"), f"{tokens:,} tokens")
            budget.require(tokens * width, self.device, f"{tokens:,} tokens")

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
        self._check_size(batch, cache, states is not None)
        view = self._passing_view(batch) if cache is None else self.reserve(batch, cache, batch.past + batch.length)
        result = self._output(batch, self.model.output_size)
        if states is not None:
            states += [self._output(batch, self.model.stack.hidden_size) for _ in self.model.blocks]
        self.run(batch, view, partial(_scatter, batch, result), embeddings, states)
        if cache is not None and view is not None:
            cache.commit(view, batch.past + batch.length)
        return result

    def run(
        self,
        batch: Batch,
        cache: CacheView | None,
        collect: Callable[[Table, torch.Tensor], None],
        embeddings: torch.Tensor | None = None,
        states: list[torch.Tensor] | None = None,
        prefill: bool = False,
    ) -> None:
        """Gives `collect` the tokens of each chunk and their last hidden states, which it must copy. With `prefill`
        they are the last block's inputs instead, and only the cache is complete."""
        length = extremes(batch.table["position"])[1] + 1
        for table in batch.chunks(self.chunk, whole_sequences=cache is None or not batch.causal):
            with self.bucket(len(table)) as bucket:
                arena = bucket.arena
                if cache is None:
                    self.model.load(arena, in_one_row(table), arena.passing_cache, length, causal=batch.causal)
                else:
                    self.model.load(arena, table, cache, length, batch.dense, batch.causal)
                if embeddings is not None:
                    bucket.inputs[: len(table)] = embeddings.flatten(0, 1)[batch.places(table)]
                if states is not None:
                    self.model(arena, partial(_scatter_next, batch, iter(states), table))
                elif batch.dense is not None:
                    self.model(arena)
                else:
                    (bucket.prefill if prefill else bucket.body)()
                collect(table, (arena.hidden if prefill else bucket.outputs)[: len(table)])

    def logits(self, hidden: torch.Tensor, scaled: bool = True) -> torch.Tensor:
        """The LM head on `[..., width]`, in fp32. If `scaled`, then what a language model does to its result."""
        assert self._head is not None
        with self._lock, torch.no_grad():  # A fork must not find another thread inside a math library.
            result = self._head(hidden, torch.float32, own_bias=True)
            if scaled:
                self.model.scale_logits(result.view(-1, self._head.outputs), self.model.spec.logits)
        return result

    def draw(self, logits: torch.Tensor, sampling: Sampling) -> Integers:
        """A token for each row of `[rows, vocabulary]` logits, as `picks` gives them."""
        return np.concatenate([self._draw(part, sampling) for part in logits.split(self.chunk)])

    def _draw(self, logits: torch.Tensor, sampling: Sampling) -> Integers:
        with self.bucket(len(logits)) as bucket:
            bucket.arena.step.load(np.zeros(len(logits), TOKEN))
            bucket.prepare_draw(sampling)
            bucket.draw(logits)
            return self.picks(bucket)

    def picks(self, bucket: Bucket) -> Integers:
        """The first rank's tokens for the loaded step; -1 where the logits are not finite."""
        count = bucket.arena.step.count
        if self.ranks.size > 1:
            self.ranks.broadcast(bucket.picks[:count])
        return bucket.read_picks()[:count].copy()

    def reserve(self, batch: Batch, cache: KVCache, slots: int, shapes: Sequence[CacheShape] = ()) -> CacheView:
        """The cache's buffers, ready for the batch and with at least `slots` slots."""
        view = self.grow(cache, batch.rows, slots, shapes)
        if batch.skips_padding:  # A later pass with a dense mask reads these slots, and 0 * NaN is NaN.
            view.clear(*(torch.from_numpy(index).to(self.device) for index in batch.skipped()))
        return view

    def grow(self, cache: KVCache, rows: int, slots: int, shapes: Sequence[CacheShape] = ()) -> CacheView:
        """By default the cache has the model's layers."""
        shapes = shapes or self.model.cache_shapes
        budget.require(cache.missing_bytes(shapes, rows, slots), self.device, "The KV cache")
        return cache.reserve(shapes, rows, slots)

    def _passing_view(self, batch: Batch) -> CacheView | None:
        """For a pass that keeps no cache: layers of one shape overwrite each other. None if the arena's will do."""
        if batch.dense is None:
            return None
        shapes = list(dict.fromkeys(self.model.cache_shapes))
        layers = self.grow(KVCache.empty(len(shapes)), batch.rows, batch.length, shapes).layers
        return CacheView([layers[shapes.index(shape)] for shape in self.model.cache_shapes])

    def _check_size(self, batch: Batch, cache: KVCache | None, with_states: bool) -> None:
        stack, tokens, end = self.model.stack, batch.rows * batch.length, batch.past + batch.length
        size = tokens * stack.hidden_size * self.dtype.itemsize * (1 + with_states * len(stack.layers))
        if cache is not None:
            size += cache.missing_bytes(self.model.cache_shapes, batch.rows, end)
        at_once = batch.length if cache is None or not batch.causal else 0
        if batch.dense is not None:
            at_once, kept = tokens, (batch.dense.probabilities is not None) * len(stack.layers)
            size += tokens * end * stack.most_heads * (4 + kept * self.dtype.itemsize)
        budget.require(size + at_once * self._arena_row_bytes, self.device, "This forward")

    def _output(self, batch: Batch, width: int) -> torch.Tensor:
        result = huge_pages.empty((batch.rows, batch.length, width), self.dtype, self.device)
        return result.zero_() if batch.skips_padding else result


def _no_grad() -> AbstractContextManager[Any]:
    return torch.no_grad() if torch.is_grad_enabled() else nullcontext()


def _scatter(batch: Batch, output: torch.Tensor, table: Table, values: torch.Tensor) -> None:
    rows, count = output.flatten(0, 1), len(table)
    values = values if values.shape[0] == count else values[:count]
    if count == rows.shape[0]:
        rows.copy_(values)
    elif batch.skips_padding:
        rows[batch.places(table)] = values.to(output.dtype)
    else:
        rows.narrow(0, int(batch.places(table[:1])), count).copy_(values)


def _scatter_next(batch: Batch, outputs: Iterator[torch.Tensor], table: Table, values: torch.Tensor) -> None:
    _scatter(batch, next(outputs), table, values)
