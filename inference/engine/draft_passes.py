"""Runs a draft model for all the sequences of a step: one pass for each token that it guesses."""

from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..cache.manager import CacheManager, RecurrentIO, SequenceCache
from ..cache.recurrent import StateLinks
from ..ops.plan.sample_batch import SampleSettings
from ..runtime.abi import TOKEN
from .bucket import Bucket
from .runner import Runner

MAX_FIRST_PASS_TOKENS = 32
"""The first pass also reads the tokens that have come since the last guess, if it has no more than this in all."""
_UNSAMPLED = SampleSettings()


@dataclass(eq=False)
class DraftContext(SequenceCache):
    """The part of a sequence that a draft model sees, and that model's cache. `tokens` are all true ones."""

    num_skipped: int = 0
    """How many of the sequence's tokens are left out."""
    is_whole: bool = True
    """Whether it has all of the sequence's text."""
    guess: list[int] = field(default_factory=list)
    """What the model has guessed after `tokens`. All but the last are cached, and not committed."""
    logprobs: list[float] = field(default_factory=list)
    """The log probability that the model gave to each."""

    @property
    def num_unread(self) -> int:
        return len(self.tokens) - self.state.length


class Guesser(NamedTuple):
    """One sequence's part in the passes. The last three fields are those of `DraftSequence` in params/draft.h."""

    context: DraftContext
    settings: SampleSettings
    uniforms: list[float]
    """The random number of each pass."""
    stop_ids: list[int]
    hit_rates: list[float]
    mean_hit_rate: float


class _Span(NamedTuple):
    """Successive tokens of one sequence in one pass."""

    start: int
    token_ids: list[int]
    states: RecurrentIO


class DraftPasses:
    def __init__(self, runner: Runner, first_position: int, cache_manager: CacheManager) -> None:
        self._runner, self._first_position, self._cache_manager = runner, first_position, cache_manager

    def read(self, context: DraftContext) -> None:
        """Cache all of the context's tokens but the last."""
        while context.num_unread > 1:
            start = context.state.length
            stop = min(start + self._runner.chunk_size, len(context.tokens) - 1)
            states = self._cache_manager.allocate(context, start, range(stop, stop + 1))
            with self._runner.bucket(stop - start) as bucket:
                self._load(bucket, [context], [_Span(start, context.tokens[start:stop], states)], decodes=False)
                bucket.prefill()
                self._runner.synchronize()
            self._cache_manager.commit(context, stop)

    def guess(self, guessers: list[Guesser], depth: int, pass_cost: float, row_cost: float) -> None:
        """Leave up to `depth` tokens in each context's `guess`. The costs are those of `DraftLoop` in params/draft.h.

        Only the native loop ends early, when the guesses have become too unlikely."""
        runner, spans = self._runner, []
        contexts = [guesser.context for guesser in guessers]
        for context in contexts:
            start, stop = context.state.length, len(context.tokens)
            states = self._cache_manager.allocate(context, start, range(stop, stop + depth))
            spans.append(_Span(start, context.tokens[start:], states))
        if runner.loops_natively:
            self._loop_natively(guessers, spans, depth, pass_cost, row_cost)
        else:
            self._loop_in_python(guessers, spans, depth)
        for context in contexts:
            self._cache_manager.commit(context, len(context.tokens))

    def _loop_natively(
        self, guessers: list[Guesser], spans: list[_Span], depth: int, pass_cost: float, row_cost: float
    ) -> None:
        runner, contexts = self._runner, [guesser.context for guesser in guessers]
        with runner.bucket(MAX_FIRST_PASS_TOKENS) as bucket:  # With one size, there is one plan to record.
            self._load_pass(bucket, contexts, spans, [guesser.settings for guesser in guessers])
            loop = runner.draft_loop
            loop.state[0] = True, len(guessers), 0, depth, pass_cost, row_cost
            for row, (guesser, span) in enumerate(zip(guessers, spans, strict=True)):
                _, _, uniforms, stop_ids, hit_rates, mean_hit_rate = guesser
                loop.sequences[row] = uniforms, 0, 0, 0, stop_ids, hit_rates, mean_hit_rate, 1
                if states := span.states.write:
                    length = len(guesser.context.tokens)
                    loop.sequences["states"][row, :depth] = [states[length + at].address for at in range(depth)]
            last_positions = [self._first_position + len(context.tokens) - 1 for context in contexts]
            positions = np.add.outer(np.arange(1, depth), last_positions).ravel()
            for rope, table in zip(runner.model.ropes, loop.cos_sin, strict=True):
                table[: len(positions)] = rope.cos_sin(positions, 0)
            bucket.draft(runner.sampler, loop)
            count = loop.state["passes"][0]
            results = (loop.sequences[name][: len(contexts), :count].tolist() for name in ("token_ids", "logprobs"))
            for context, guess, logprobs in zip(contexts, *results, strict=True):
                context.guess, context.logprobs = guess, logprobs

    def _loop_in_python(self, guessers: list[Guesser], spans: list[_Span], depth: int) -> None:
        runner, contexts = self._runner, [guesser.context for guesser in guessers]
        for ahead in range(depth):
            settings = [guesser.settings._replace(uniform=guesser.uniforms[ahead]) for guesser in guessers]
            with runner.bucket(sum(len(span.token_ids) for span in spans)) as bucket:
                self._load_pass(bucket, contexts, spans, settings)
                bucket.decode(runner.sampler)
                samples = runner.sampler.results()
            for row, (context, (token_id, logprobs)) in enumerate(zip(contexts, samples, strict=False)):
                assert logprobs is not None
                context.guess.append(token_id)
                context.logprobs.append(logprobs.logprob)
                slot, states = len(context.tokens) + ahead, spans[row].states.write
                spans[row] = _Span(slot, [max(token_id, 0)], RecurrentIO(states.get(slot), states))

    def _load_pass(
        self, bucket: Bucket, contexts: list[DraftContext], spans: list[_Span], settings: list[SampleSettings]
    ) -> None:
        num_rows = self._load(bucket, contexts, spans, decodes=True)
        self._runner.sampler.load(settings + [_UNSAMPLED] * (num_rows - len(settings)), is_guess=True)

    def _load(self, bucket: Bucket, contexts: abc.Sequence[DraftContext], spans: list[_Span], decodes: bool) -> int:
        """Load a step, and return its number of tokens. If it `decodes`, row i is the last token of span i."""
        model, count = self._runner.model, sum(len(span.token_ids) for span in spans)
        records: list[tuple[int, ...]] = [()] * count
        links, next_row = StateLinks(count) if model.stack.is_recurrent else None, len(spans) * decodes
        for cache_row, (start, token_ids, states) in enumerate(spans):
            rows = list(range(next_row, next_row := next_row + len(token_ids) - decodes)) + [cache_row] * decodes
            for slot, (row, token_id) in enumerate(zip(rows, token_ids, strict=True), start):
                records[row] = token_id, 0, self._first_position + slot, cache_row, slot, 0, slot + 1
            if links is not None:
                outputs = {at - start: state for at, state in states.write.items() if 0 < at - start <= len(rows)}
                links.add_sequence(rows, states.read, outputs)
        view = self._cache_manager.view(contexts)
        model.load(bucket.arena, np.array(records, TOKEN), view, 0, decoded=count * decodes, links=links)
        return count
