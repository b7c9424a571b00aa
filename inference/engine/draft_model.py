"""Drafts with a small model, which transformers calls an assistant.

The draft model must first read the text, and for a long prompt that would take longer than a short answer can gain. So
it reads only as much as its drafts are expected to repay: the end of the text at first, and all of it once the answer
has gone on for long enough.
"""

import math
import time
import weakref
from collections import defaultdict
from itertools import accumulate
from operator import mul

from ..cache.manager import CacheManager, SequenceCache
from ..cache.state import CacheState
from ..runtime.abi import CONFIDENCE_BINS, MAX_DRAFT_DEPTH, MAX_DRAFT_STOPS, PAGE_SLOTS
from .draft_costs import MAX_DRAFT_ROWS
from .draft_passes import MAX_FIRST_PASS_TOKENS, DraftContext, DraftPasses, Guesser
from .learned_drafter import MAX_SEQUENCES, Drafts, LearnedDrafter, Passes, score, temperature_range
from .request import DraftToken, Sequence
from .runner import DraftModel, Runner
from .sampler import random_uniform, sample_settings

MIN_CONTEXT = 64
MAX_CONTEXT = 2048
"""The draft model forgets older tokens, so its memory and its time do not grow with the text."""
_SINK_TOKENS = 4  # Attention needs the first tokens of a text, so they stay when the rest of its start is cut.
_PROMPT_SHARE = 0.01  # Reading may add this share to the time of the model's own prefill, whatever it gains.
_SHORT_ANSWER = 2  # Many answers are a word or two. The draft model waits until one is longer than this.
_SMALL_CATCH_UP = MAX_FIRST_PASS_TOKENS // MAX_SEQUENCES
_HIT_RATE_WEIGHT = 0.02


class ModelDrafter(LearnedDrafter):
    """A guess is drawn with the settings and the random number of the token that it stands for. The probability that
    the draft model gives it tells how likely it is to be right, by a table that is learned along the way."""

    max_depth = MAX_DRAFT_DEPTH

    def __init__(self, runner: Runner, draft_model: DraftModel, cache_manager: CacheManager) -> None:
        own, main = draft_model.runner.model, runner.model
        relative_cost, on_cpu = own.store.nbytes / main.store.nbytes, draft_model.runner.device.type == "cpu"
        if not on_cpu:  # A small model's time on a GPU goes to launching its kernels.
            relative_cost = max(relative_cost, 0.25 * len(own.stack.layers) / len(main.stack.layers))
        super().__init__(runner, runner.ranks.all_min(round(relative_cost * 1000)) / 1000)  # Shards differ in size.
        self._own: Runner = weakref.proxy(draft_model.runner)  # One call's assistant must not live as long as this.
        self._passes = DraftPasses(self._own, draft_model.first_position, cache_manager)
        self._cache_manager = cache_manager
        positions = min(MAX_CONTEXT, own.positions_left(draft_model.first_position))
        self.max_depth = min(self.max_depth, positions // 2)
        self._max_context = positions - self.max_depth
        self._tokens_per_pass = 8 if on_cpu else 128
        """How many tokens of a prompt a model reads in the time of one decode step."""
        self.probe_passes = 1 + MIN_CONTEXT / self._tokens_per_pass
        initial = [0.25 + 0.75 * (index + 0.5) / CONFIDENCE_BINS for index in range(CONFIDENCE_BINS)]
        self._hit_rate_tables: dict[int, list[float]] = defaultdict(initial.copy)

    def _can_guess(self, sequence: Sequence) -> bool:
        is_ours = sequence.draft_model is not None and sequence.draft_model.runner == self._own
        return is_ours and sequence.num_generated > _SHORT_ANSWER

    def _forget(self, sequence: Sequence) -> None:
        self._cache_manager.free_draft(sequence.cache)

    def _hit_rates(self, sequence: Sequence) -> list[float]:
        return self._hit_rate_tables[temperature_range(sequence)]

    # Reading

    def _catch_up(self, passes: Passes) -> list[Sequence]:
        # A probe reads for one sequence only, since reading is most of its cost.
        sequences = passes.sequences if passes.saving else passes.sequences[:1]
        return [sequence for sequence in sequences if self._read(sequence, passes)]

    def _read(self, sequence: Sequence, passes: Passes) -> bool:
        """Bring the sequence's context up to date, and return true, if there is the time and the memory for that."""
        context, affordable = _context(sequence), self._affordable_tokens(sequence, passes)
        can_read_all = len(sequence.tokens) <= min(affordable, self._max_context)
        if context is None or (can_read_all and not context.is_whole):
            context = self._new_context(sequence)
        context.tokens += self._known_ids(sequence.tokens[context.num_skipped + len(context.tokens) :])
        if not context.num_unread:  # The step after its last guess was dropped.
            return False
        if len(context.tokens) > self._max_context or context.num_unread > max(affordable, _SMALL_CATCH_UP):
            if affordable < MIN_CONTEXT:
                return False
            context = self._new_context(sequence, min(affordable, self._max_context // 2))
        length = len(context.tokens) + self.max_depth
        wanted: dict[SequenceCache, int] = {context: length + PAGE_SLOTS}
        if length > context.reserved_length and not self._cache_manager.admit(wanted, all_or_none=True, is_draft=True):
            return False
        if context.num_unread > MAX_FIRST_PASS_TOKENS // len(passes.sequences):
            self._passes.read(context)
        return True

    def _affordable_tokens(self, sequence: Sequence, passes: Passes) -> int:
        """Return how many tokens the draft model may read. An answer is taken to go on for half as long again."""
        if not passes.saving:
            return MIN_CONTEXT
        count, generated = len(passes.sequences), sequence.num_generated
        steps_ahead = min((generated - _SHORT_ANSWER) / 2, sequence.params.max_new_tokens - generated)
        saved_steps = passes.saving * steps_ahead / count
        prefill_steps = (sequence.prompt_length - sequence.cache.num_reused) / self._tokens_per_pass
        costs = self._runner.draft_costs
        step_cost = costs.step_cost(count) or count / passes.rate
        token_cost = (costs.pass_cost(1) or self._assumed_cost * step_cost) / self._tokens_per_pass
        return int((saved_steps + _PROMPT_SHARE * prefill_steps) * step_cost / token_cost)

    def _new_context(self, sequence: Sequence, max_length: int | None = None) -> DraftContext:
        """Start again with the sequence's text, without its images and sounds, and cut to `max_length` if given."""
        self._forget(sequence)
        tokens = self._known_ids(sequence.tokens)
        for span in reversed(sequence.prompt.media):
            del tokens[span.start : min(span.stop, len(sequence.tokens) - 1)]
        if max_length is not None and len(tokens) > max_length:
            kept = min(_SINK_TOKENS, max_length // 2)
            del tokens[kept : kept - max_length]
        layout, num_skipped = self._own.model.internal_cache_layout, len(sequence.tokens) - len(tokens)
        context = DraftContext(tokens, max(sequence.prompt_length - num_skipped, 1), CacheState.empty(layout))
        context.num_skipped, context.is_whole, sequence.cache.draft = num_skipped, max_length is None, context
        if context.is_whole and sequence.cache.namespace is not None:
            context.namespace = id(layout), sequence.prompt.cache_salt  # An entry keeps its layout, and so that id.
            self._cache_manager.reuse_prefix(context)
        return context

    def _known_ids(self, tokens: list[int]) -> list[int]:
        """Replace the tokens that the draft model lacks, as it may where only one of the vocabularies is padded."""
        vocabulary = self._own.model.vocabulary
        return [token if 0 <= token < vocabulary else 0 for token in tokens]

    # Guessing

    def _guess(self, passes: Passes) -> tuple[Drafts, int]:
        costs, sequences, started = self._runner.draft_costs, passes.sequences, time.perf_counter()
        guessers = [self._guesser(sequence) for sequence in sequences]
        is_usual = all(guesser.context.num_unread <= _SMALL_CATCH_UP for guesser in guessers)
        depth = passes.depth
        if self._own.loops_natively and passes.saving:  # It goes on while it is confident, and the step has rows.
            depth = max(depth, MAX_DRAFT_ROWS // len(sequences))
        remaining = max(seq.params.max_new_tokens - seq.num_generated - 1 for seq in sequences)
        depth = min(depth, self.max_depth, remaining)
        row_cost = costs.row_cost(len(sequences), len(sequences) * passes.depth)
        self._passes.guess(guessers, depth, passes.cost_each * passes.rate, row_cost * passes.rate)
        num_passes, drafts = len(guessers[0].context.guess), {}
        if is_usual:
            costs.record_pass(len(sequences), (time.perf_counter() - started) / num_passes)
        for sequence, (context, *_, hit_rates, _) in zip(sequences, guessers, strict=True):
            assert sequence.draft_model is not None
            probs = accumulate((hit_rates[_bin(logprob)] for logprob in context.logprobs), mul)
            drafts[sequence] = list(map(DraftToken, context.guess[: sequence.draft_model.max_tokens], probs))
        return drafts, num_passes

    def _guesser(self, sequence: Sequence) -> Guesser:
        """Every pass has the first one's penalties and bans, which can only make a guess worse."""
        context, first = _context(sequence), sequence.num_generated
        assert context is not None
        context.guess, context.logprobs = [], []
        settings = sample_settings(sequence, self._own.model.logits_size, is_guess=True)._replace(num_top_logprobs=0)
        uniforms = [0.0] * MAX_DRAFT_DEPTH
        if settings.temperature:
            uniforms = [random_uniform(sequence.seed, index) for index in range(first, first + MAX_DRAFT_DEPTH)]
        stop_ids = [*sequence.params.ending_token_ids, *[-1] * MAX_DRAFT_STOPS][:MAX_DRAFT_STOPS]
        hit_rates, mean_hit_rate = self._hit_rates(sequence), self._acceptance(sequence).later
        return Guesser(context, settings, uniforms, stop_ids, hit_rates, mean_hit_rate)

    def _take_hits(self, sequence: Sequence) -> list[bool]:
        """Also commit the guessed tokens that were right, which the draft model then need not read."""
        context = _context(sequence)
        if context is None or not context.guess or not self._can_guess(sequence):
            return []
        length, guess = len(context.tokens), context.guess
        if not (true_ids := sequence.tokens[context.num_skipped + length :]):
            return []
        hits, hit_rates, context.guess = score(guess, true_ids), self._hit_rates(sequence), []
        for hit, index in zip(hits, map(_bin, context.logprobs), strict=False):
            hit_rates[index] += (hit - hit_rates[index]) * _HIT_RATE_WEIGHT
        context.tokens += self._known_ids(true_ids)
        if num_cached := len(hits) - 1:  # The last of them was wrong, or was not run, or must run for its logits.
            self._cache_manager.commit(context, length + num_cached)
        return hits


def _context(sequence: Sequence) -> DraftContext | None:
    context = sequence.cache.draft
    return context if isinstance(context, DraftContext) else None


def _bin(logprob: float) -> int:
    return min(int(math.exp(logprob) * CONFIDENCE_BINS), CONFIDENCE_BINS - 1) if logprob <= 0 else 0
