"""Runs a transformer over a batch, a chunk of tokens at a time, by replaying recorded plans."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import torch

from ..batching.adapters import TokenAdapters, join_adapters
from ..batching.encoder_keys import EncoderKeys
from ..batching.features import Features
from ..batching.packing import Batch, in_one_row, integers, link_states
from ..batching.step import extremes
from ..cache.dense import CacheShape, KVCache
from ..cache.prefix import PrefixCache
from ..cache.recurrent import RecurrentState
from ..cache.view import DenseView
from ..cached import cached_property
from ..config import Execution
from ..distributed.link import free_before_shutdown
from ..layers.arena import scratch_cache
from ..layers.mtp import MtpHead
from ..layers.transformer import Transformer
from ..layers.vocabulary import whole_projection
from ..ops.plan.draft_loop import DraftLoopOp
from ..runtime.abi import TOKEN, Table
from ..runtime.graph import Graphs, StreamOrder
from ..runtime.plan import GRAPH_ROWS, Scratch
from ..system import budget, huge_pages, threads
from .bucket import Bucket
from .draft_costs import MAX_DRAFT_ROWS, DraftCosts
from .sampler import MAX_LOGIT_ROWS, Sampler
from .shared_passes import Pass, PassQueue


class DraftModel(NamedTuple):
    runner: "Runner"
    first_position: int
    """The position that it gives to a text's first token."""
    max_tokens: int | None = None
    """The most tokens that it may draft at once."""


class Runner:
    """One thread at a time runs a forward's chunk or a scheduler's step; caches belong to the callers."""

    def __init__(self, model: Transformer, config: Execution) -> None:
        self.model, self.config = model, config
        self.device, self.dtype = model.target.device, model.store.precision.module_dtype
        # Enough tokens to be bound by arithmetic, and few enough for the arena to stay small.
        self.chunk_size = 512 if self.device.type == "cpu" else 4096
        self.ranks = model.store.ranks
        self._device_type = self.device.type
        self.prefix_cache = PrefixCache(config.prefix_cache_mb)
        self.decode_steps, self.draft_costs = 0, DraftCosts(self._row_cost())
        self._passes = PassQueue()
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
        self.launches_ahead = on_cuda and self.ranks.size == 1  # Ranks meet before every step, which waits for the GPU.
        """Whether a scheduler may launch a step before it has read the last one's tokens."""
        self.mtp = Runner(MtpHead(model), config) if MtpHead.is_in(model) else None
        """The runner of the model's multi-token prediction head, if it has one."""
        self.draft_model: DraftModel | None = None
        self.loops_natively = model.target.name == "cpu" and self.ranks.size == 1 and not model.target.flags.fallback
        """Whether it can decode several tokens in one native call, as a draft model."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The weights never change, so copies of a model share them.

    def _row_cost(self) -> float | None:
        """Return the assumed cost of a draft token, or None to time it. A clock may choose a step's size only where
        that changes no bit of the results, which is on one rank's CPU kernels."""
        if self.device.type != "cpu":
            return 0.03
        return 0.25 if self.ranks.size > 1 or self.model.target.flags.fallback else None

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.model, MAX_DRAFT_ROWS if isinstance(self.model, MtpHead) else MAX_LOGIT_ROWS)

    @cached_property
    def draft_loop(self) -> DraftLoopOp:
        return DraftLoopOp(self.model.target, MAX_DRAFT_ROWS, [rope.dim for rope in self.model.ropes])

    def release(self) -> None:
        """Free the arenas, the plans and the kept prefixes. They are made again if needed."""
        self.prefix_cache.clear()
        if self.mtp is not None:
            self.mtp.release()
        if self.draft_model is not None:
            self.draft_model.runner.release()
        with self._lock:
            self._streams.finish()
            self._buckets.clear()
            if self.graphs is not None:
                self.graphs.clear()
            vars(self).pop("sampler", None)

    def synchronize(self) -> None:
        """Wait for what this thread has queued on the device."""
        if self._device_type != "cpu":
            self.ranks.agree("work")  # A collective in a graph has no time limit; this one, behind it, has.
            torch.accelerator.current_stream(self.device).synchronize()

    @contextmanager
    def bucket(self, tokens: int) -> Iterator[Bucket]:
        """Give the sole use of a bucket with room for `tokens`."""
        with self._lock, _no_grad(), self._no_autocast():
            self._streams.enqueue()
            capacity = 1 << (tokens - 1).bit_length() if tokens <= self.chunk_size else tokens
            if (bucket := self._buckets.get(capacity)) is None:
                graphs = self.graphs if capacity <= min(GRAPH_ROWS, self.chunk_size) else None
                bucket = Bucket(self.model, capacity, self._scratch, graphs)
            if capacity <= self.chunk_size:
                self._buckets[capacity] = bucket
            try:
                with self.ranks.forward_pass():
                    yield bucket
            finally:
                bucket.arena.release()

    def _no_autocast(self) -> AbstractContextManager[Any]:
        kind = self._device_type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()

    def check_ids(self, ids: torch.Tensor) -> None:
        """Check token ids, and that there is memory for their table, the first thing that grows with a request."""
        self.check_count(ids.numel())
        self.model.check_ids(integers("input_ids", ids))

    def check_count(self, tokens: int) -> None:
        if tokens > self.chunk_size:
            width = self.model.input_size * self.dtype.itemsize
            budget.require(tokens * TOKEN.itemsize, torch.device("cpu"), f"{tokens:,} tokens")
            budget.require(tokens * width, self.device, f"{tokens:,} tokens")

    def forward(
        self,
        batch: Batch,
        cache: KVCache | None,
        features: Features | None = None,
        states: list[torch.Tensor] | None = None,
        encoder: EncoderKeys | None = None,
        last_tokens: int = 0,
    ) -> torch.Tensor:
        """Return the last hidden states, `[rows, length, width]`, with zeros at skipped padding. The empty list
        `states`, if given, receives each layer's input and the last one's output. `features` has a row for each
        token of the flattened batch. If `last_tokens` is above 0, only so many results at each row's end are valid."""
        self.model.check_tables(batch.table)
        self._check_size(batch, cache, states is not None)
        view = self._scratch_view(batch) if cache is None else self._reserve(batch, cache)
        result = self._output(batch, self.model.output_size)
        if states is not None:
            states += [
                self._output(batch, self.model.stack.hidden_size) for _ in range(len(self.model.stack.layers) + 1)
            ]
        recurrent: list[RecurrentState | None] = []
        if self.model.stack.is_recurrent:
            recurrent = cache.recurrent.read(batch.rows) if cache and cache.recurrent else [None] * batch.rows
        can_share_step = all(extra is None for extra in (view, features, states, encoder)) and not recurrent
        if can_share_step and self.ranks.size == 1 and 0 < len(batch.table) <= self.chunk_size:
            stream = None if self._device_type == "cpu" else torch.accelerator.current_stream(self.device)
            kind = batch.causal, self.model.uses_long_rope(_length(batch.table)), stream
            self._passes.run(Pass(batch, result, kind), self.chunk_size, self._run_together)
        else:
            if last_tokens and cache is not None and batch.causal and batch.dense is None and not recurrent:
                is_last = batch.table["slot"] >= batch.past + batch.length - last_tokens
                prompts, batch = replace(batch, table=batch.table[~is_last]), replace(batch, table=batch.table[is_last])
                self._run(prompts, view, None, features, None, encoder, recurrent)
            self._run(batch, view, result, features, states, encoder, recurrent)
        if cache is not None and view is not None:
            cache.commit(view, batch.past + batch.length, recurrent)
        return result

    def _run_together(self, passes: list[Pass]) -> None:
        table, causal, adapters = in_one_row(*(queued.batch.table for queued in passes)), passes[0].batch.causal, None
        if any(queued.batch.adapters for queued in passes):
            adapters = join_adapters([_token_adapters(queued.batch) for queued in passes])
        with self.bucket(len(table)) as bucket:
            arena = bucket.arena
            self.model.load(arena, table, arena.scratch_cache, _length(table), causal=causal, adapters=adapters)
            bucket.forward()
            rest = bucket.outputs
            for queued in passes:
                # Another thread's result may be an inference tensor.
                with nullcontext() if queued is passes[0] else torch.inference_mode():
                    queued.batch.scatter(queued.batch.table, rest, queued.result)
                rest = rest if queued is passes[-1] else rest[len(queued.batch.table) :]

    def _run(
        self,
        batch: Batch,
        cache: DenseView | None,
        result: torch.Tensor | None,
        features: Features | None,
        states: list[torch.Tensor] | None,
        encoder: EncoderKeys | None,
        recurrent: list[RecurrentState | None],
    ) -> None:
        """Run the batch chunk by chunk. `recurrent` has each row's state, if the model has any, and is updated. With no
        `result`, the tokens run only until they are cached."""
        length = _length(batch.table)
        new_state = partial(RecurrentState.empty, self.model.states.recurrent_size, self.device)
        for table in batch.chunks(self.chunk_size, whole_sequences=cache is None or not batch.causal):
            with self.bucket(len(table)) as bucket:
                arena, cross = bucket.arena, None if encoder is None else (encoder, table)
                placed, view = (in_one_row(table), arena.scratch_cache) if cache is None else (table, cache)
                links = link_states(batch, table, recurrent, new_state, keep=cache is not None) if recurrent else None
                self.model.load(
                    arena,
                    placed,
                    view,
                    length,
                    batch.dense,
                    batch.causal,
                    encoder=cross,
                    links=links,
                    adapters=(batch.adapters, table["row"]),
                )
                if features is not None:
                    self.model.load_features(arena, slice(len(table)), features[batch.flat_indices(table)])
                if result is None:
                    bucket.prefill()
                    continue
                if states is not None:
                    self.model(arena, partial(_scatter_next, batch, iter(states), table))
                elif batch.dense is not None:
                    self.model(arena)
                else:
                    bucket.forward()
                batch.scatter(table, bucket.outputs, result)

    def logits(self, hidden: torch.Tensor, scaled: bool = True) -> torch.Tensor:
        """Apply the LM head to `[..., width]`, in fp32. If `scaled`, also apply the model's scale and soft cap."""
        projection = self._projections[scaled]
        with self._lock, torch.no_grad():  # A fork must not find another thread inside a math library.
            result = projection(hidden, torch.float32, packed_bias=True)
            if scaled:
                self.model.scale_logits(result.view(-1, projection.outputs), self.model.spec.logits)
        return result

    def _reserve(self, batch: Batch, cache: KVCache) -> DenseView:
        view = self.grow(cache, batch.rows, batch.past + batch.length, self.model.cache_layout.kv_shapes)
        if batch.skips_padding:  # A later pass with a dense mask reads these slots, and 0 * NaN is NaN.
            view.clear(*(torch.from_numpy(index).to(self.device) for index in batch.skipped()))
        return view

    def grow(self, cache: KVCache, rows: int, slots: int, shapes: Sequence[CacheShape]) -> DenseView:
        """Return the cache's buffers with at least `slots` slots, or raise if there is no memory for them."""
        budget.require(cache.missing_bytes(shapes, rows, slots), self.device, "The KV cache")
        return cache.reserve(shapes, rows, slots)

    def _scratch_view(self, batch: Batch) -> DenseView | None:
        """Return a cache for a pass that keeps none, or None if the arena's will do."""
        return None if batch.dense is None else scratch_cache(self.model.cache_layout, batch.rows, batch.length)

    def _check_size(self, batch: Batch, cache: KVCache | None, with_states: bool) -> None:
        stack, tokens, end = self.model.stack, batch.rows * batch.length, batch.past + batch.length
        size = tokens * stack.hidden_size * self.dtype.itemsize * (1 + with_states * len(stack.layers))
        if cache is not None:
            layout = self.model.cache_layout
            size += cache.missing_bytes(layout.kv_shapes, batch.rows, end) + 2 * batch.rows * layout.recurrent_bytes
        at_once = batch.length if cache is None or not batch.causal else 0
        if batch.dense is not None:
            at_once, kept = tokens, (batch.dense.probabilities is not None) * len(stack.layers)
            size += tokens * end * stack.max_heads * (4 + kept * self.dtype.itemsize)
        budget.require(size + at_once * self._arena_row_bytes, self.device, "This forward")

    def _output(self, batch: Batch, width: int) -> torch.Tensor:
        result = huge_pages.empty((batch.rows, batch.length, width), self.dtype, self.device)
        return result.zero_() if batch.skips_padding else result


def _length(table: Table) -> int:
    return extremes(table["position"])[1] + 1


def _token_adapters(batch: Batch) -> TokenAdapters:
    return batch.adapters or [None] * batch.rows, batch.table["row"]


def _no_grad() -> AbstractContextManager[Any]:
    return torch.no_grad() if torch.is_grad_enabled() else nullcontext()


def _scatter_next(batch: Batch, outputs: Iterator[torch.Tensor], table: Table, values: torch.Tensor) -> None:
    batch.scatter(table, values, next(outputs))
