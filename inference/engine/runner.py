"""Runs a transformer over a batch, a chunk of tokens at a time, by replaying recorded plans."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

import torch

from ..batching.encoder_keys import EncoderKeys
from ..batching.packing import Batch, in_one_row, integers
from ..batching.step import extremes
from ..cache.dense import CacheShape, KVCache
from ..cache.paged import PageLayout
from ..cache.view import DenseView
from ..cached import cached_property
from ..config import Execution
from ..distributed.link import free_before_shutdown
from ..layers.transformer import Transformer
from ..layers.vocabulary import whole_projection
from ..runtime.abi import TOKEN, Table
from ..runtime.graph import Graphs, StreamOrder
from ..runtime.plan import GRAPH_ROWS, Scratch
from ..system import budget, huge_pages, threads
from .bucket import Bucket
from .head import Head
from .prefixes import PrefixCache
from .shared_passes import Pass, PassQueue
from .step_costs import StepCosts


class Runner:
    """One thread at a time runs a forward's chunk or a scheduler's step; caches belong to the callers."""

    def __init__(self, model: Transformer, config: Execution) -> None:
        self.model, self.config = model, config
        self.device, self.dtype = model.target.device, model.store.precision.module_dtype
        # Enough tokens to be bound by arithmetic, and few enough for the arena to stay small.
        self.chunk = 512 if self.device.type == "cpu" else 4096
        self.ranks = model.store.ranks
        self._device_type = self.device.type
        self.prefixes = PrefixCache(config.prefix_cache_mb)
        self.decode_steps, self.step_costs = 0, StepCosts(self._row_cost())
        self._passes = PassQueue()
        self._layouts = {
            shapes[0].dtype: PageLayout(shapes) for shapes in (model.cache_shapes, model.unseen_cache_shapes)
        }
        heads = filter(None, (model.head, model.biased_head))
        self._projections = [whole_projection(head, model.linear, self.ranks, model.logits_size) for head in heads]
        self._arena_row_bytes = 4 * (5 * model.stack.hidden_size + sum(dict(sorted(model.buffers_needed)).values()))
        self._buckets: dict[int, Bucket] = {}
        self._lock = threads.fork_safe_lock()
        self._streams = StreamOrder(self.device)
        self._scratch: Scratch = WeakValueDictionary()
        on_cuda = model.target.name == "cuda"
        self.graphs = Graphs(self.device, self.ranks.all_min) if on_cuda and config.enable_cuda_graph else None
        if self.graphs is not None and self.ranks.capturable:
            free_before_shutdown(self.ranks.group, self.graphs)
        self.queues_steps = on_cuda and self.ranks.size == 1  # Ranks meet before every step, which waits for the GPU.
        """Whether a scheduler may launch a step before it has read the last one's tokens."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The weights never change, so copies of a model share them.

    def _row_cost(self) -> float | None:
        """A clock may choose a step's size only where that changes no bit of its results: on one rank's CPU kernels."""
        if self.device.type != "cpu":
            return 0.03
        return 0.25 if self.ranks.size > 1 or self.model.target.flags.fallback else None

    @cached_property
    def head(self) -> Head:
        return Head(self.model)

    def layout(self, seen: bool) -> PageLayout:
        """Of pages. Their dtype depends on whether a caller will see the keys and values."""
        precision = self.model.store.precision
        return self._layouts[precision.cache if seen else precision.internal_cache_dtype]

    def release(self) -> None:
        """Frees the arenas, the plans and the kept prefixes. They are made again if needed."""
        self.prefixes.clear()
        with self._lock:
            self._streams.finish()
            self._buckets.clear()
            if self.graphs is not None:
                self.graphs.clear()
            vars(self).pop("head", None)

    def synchronize(self) -> None:
        """Waits for what this thread has queued on the device."""
        if self._device_type != "cpu":
            self.ranks.agree("work")  # A collective in a graph has no time limit; this one, behind it, has.
            torch.accelerator.current_stream(self.device).synchronize()

    @contextmanager
    def bucket(self, tokens: int) -> Iterator[Bucket]:
        """The sole use of a bucket with room for `tokens`."""
        with self._lock, _no_grad(), self._no_autocast():
            self._streams.enqueue()
            capacity = 1 << (tokens - 1).bit_length() if tokens <= self.chunk else tokens
            if (bucket := self._buckets.get(capacity)) is None:
                graphs = self.graphs if capacity <= min(GRAPH_ROWS, self.chunk) else None
                bucket = Bucket(self.model, capacity, self._scratch, graphs)
            if capacity <= self.chunk:
                self._buckets[capacity] = bucket
            try:
                with self.ranks.forward_pass():
                    yield bucket
            finally:
                for step in bucket.arena.steps:
                    step.release()

    def _no_autocast(self) -> AbstractContextManager[Any]:
        kind = self._device_type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()

    def check_ids(self, ids: torch.Tensor) -> None:
        """Also that there is room for their table, which is the first thing that grows with a request."""
        self.check_count(ids.numel())
        self.model.check_ids(integers("input_ids", ids))

    def check_count(self, tokens: int) -> None:
        if tokens > self.chunk:
            width = self.model.input_size * self.dtype.itemsize
            budget.require(tokens * TOKEN.itemsize, torch.device("cpu"), f"{tokens:,} tokens")
            budget.require(tokens * width, self.device, f"{tokens:,} tokens")

    def forward(
        self,
        batch: Batch,
        cache: KVCache | None,
        embeddings: torch.Tensor | None = None,
        states: list[torch.Tensor] | None = None,
        encoder: EncoderKeys | None = None,
    ) -> torch.Tensor:
        """The last hidden states, `[rows, length, width]`, with zeros at skipped padding. The empty list `states`,
        if given, receives each block's input and the last one's output."""
        self.model.check_tables(batch.table)
        self._check_size(batch, cache, states is not None)
        view = self._passing_view(batch) if cache is None else self._reserve(batch, cache)
        result = self._output(batch, self.model.output_size)
        if states is not None:
            states += [self._output(batch, self.model.stack.hidden_size) for _ in range(len(self.model.blocks) + 1)]
        plain = all(each is None for each in (view, embeddings, states, encoder)) and self.ranks.size == 1
        if plain and 0 < len(batch.table) <= self.chunk:
            stream = None if self._device_type == "cpu" else torch.accelerator.current_stream(self.device)
            kind = batch.causal, self.model.is_long(_length(batch.table)), stream
            self._passes.run(Pass(batch, result, kind), self.chunk, self._run_together)
        else:
            self._run(batch, view, result, embeddings, states, encoder)
        if cache is not None and view is not None:
            cache.commit(view, batch.past + batch.length)
        return result

    def _run_together(self, passes: list[Pass]) -> None:
        table = in_one_row(*(each.batch.table for each in passes))
        with self.bucket(len(table)) as bucket:
            arena = bucket.arena
            self.model.load(arena, table, arena.passing_cache, _length(table), causal=passes[0].batch.causal)
            bucket.body()
            rest = bucket.outputs
            for each in passes:
                # Another thread's result may be an inference tensor.
                with nullcontext() if each is passes[0] else torch.inference_mode():
                    _scatter(each.batch, each.result, each.batch.table, rest)
                rest = rest if each is passes[-1] else rest[len(each.batch.table) :]

    def _run(
        self,
        batch: Batch,
        cache: DenseView | None,
        result: torch.Tensor,
        embeddings: torch.Tensor | None,
        states: list[torch.Tensor] | None,
        encoder: EncoderKeys | None,
    ) -> None:
        length = _length(batch.table)
        for table in batch.chunks(self.chunk, whole_sequences=cache is None or not batch.causal):
            with self.bucket(len(table)) as bucket:
                arena, cross = bucket.arena, None if encoder is None else (encoder, table)
                placed, view = (in_one_row(table), arena.passing_cache) if cache is None else (table, cache)
                self.model.load(arena, placed, view, length, batch.dense, batch.causal, encoder=cross)
                if embeddings is not None:
                    bucket.inputs[: len(table)] = embeddings.flatten(0, 1)[batch.places(table)]
                if states is not None:
                    self.model(arena, partial(_scatter_next, batch, iter(states), table))
                elif batch.dense is not None:
                    self.model(arena)
                else:
                    bucket.body()
                _scatter(batch, result, table, bucket.outputs)

    def logits(self, hidden: torch.Tensor, scaled: bool = True) -> torch.Tensor:
        """The LM head on `[..., width]`, in fp32. If `scaled`, then what a language model does to its result."""
        projection = self._projections[scaled]
        with self._lock, torch.no_grad():  # A fork must not find another thread inside a math library.
            result = projection(hidden, torch.float32, packed_bias=True)
            if scaled:
                self.model.scale_logits(result.view(-1, projection.outputs), self.model.spec.logits)
        return result

    def _reserve(self, batch: Batch, cache: KVCache) -> DenseView:
        view = self.grow(cache, batch.rows, batch.past + batch.length)
        if batch.skips_padding:  # A later pass with a dense mask reads these slots, and 0 * NaN is NaN.
            view.clear(*(torch.from_numpy(index).to(self.device) for index in batch.skipped()))
        return view

    def grow(self, cache: KVCache, rows: int, slots: int, shapes: Sequence[CacheShape] = ()) -> DenseView:
        """The cache's buffers, with at least `slots` slots. By default it has the model's layers."""
        shapes = shapes or self.model.cache_shapes
        budget.require(cache.missing_bytes(shapes, rows, slots), self.device, "The KV cache")
        return cache.reserve(shapes, rows, slots)

    def _passing_view(self, batch: Batch) -> DenseView | None:
        """For a pass that keeps no cache: layers of one shape overwrite each other. None if the arena's will do."""
        if batch.dense is None:
            return None
        shapes = list(dict.fromkeys(self.model.cache_shapes))
        layers = self.grow(KVCache.empty(len(shapes)), batch.rows, batch.length, shapes).layers
        return DenseView([layers[shapes.index(shape)] for shape in self.model.cache_shapes])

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


def _length(table: Table) -> int:
    return extremes(table["position"])[1] + 1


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
