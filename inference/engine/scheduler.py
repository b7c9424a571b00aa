"""The scheduling policy of continuous batching: which sequences get memory, and which tokens the next step runs.

A request is one caller's sequences. In a lockstep request, such as a beam search, they are admitted and preempted
together. Prefill stops one token short of a sequence's end: the last token runs as a decode row, which gives logits.

Memory and caches are the `CacheManager`'s job, and running a step is `EngineCore`'s. The policy reads no clock, so the
ranks of a sharded model make the same choices.
"""

from collections import defaultdict, deque
from itertools import islice

from ..cache.manager import CacheManager
from ..runtime.plan import GRAPH_ROWS
from .batch import Decode, Prefill, ScheduledBatch
from .request import Request, Sequence
from .runner import Runner
from .sampler import MAX_LOGIT_ROWS

SHORT_CHUNK_DIVISOR = 8
"""Every token of a step waits for the whole step. So beside another caller's tokens, prompts get 1/8 of a chunk."""
STALLED_AFTER_STEPS = 4
"""A caller that has not chosen a token for this many steps no longer counts as decoding."""


class Scheduler:
    def __init__(self, runner: Runner, cache_manager: CacheManager) -> None:
        self._runner, self._cache_manager = runner, cache_manager
        self.requests: list[Request] = []
        """The unfinished requests, oldest first."""
        self._admission_order: list[Request] = []
        """The unfinished requests again. Each goes to the back when it arrives, and whenever it gets memory."""
        self._num_steps = 0

    def add(self, request: Request) -> None:
        self._admission_order.append(request)
        self.requests.append(request)

    # Admission and preemption

    def admit(self) -> None:
        """Start waiting sequences while there is memory. Go round-robin, and stop at the first that does not fit."""
        for request in [request for request in self._admission_order if request.waiting]:
            limit = None if request.lockstep else max(MAX_LOGIT_ROWS - len(request.running), 0)
            candidates = list(islice(request.waiting, limit))
            if not candidates or all(sequence.awaits_caller for sequence in candidates):
                continue
            self._mark_forks(request, candidates)
            admitted = candidates[: self._reserve(request, candidates)]
            if admitted:
                self._admission_order.remove(request)
                self._admission_order.append(request)
            for sequence in admitted:
                request.running.append(sequence)  # In this order, Ctrl-C cannot make the request look finished.
                request.waiting.popleft()
                if not sequence.cache.expected_fork_length:
                    self._reuse_prefix(request, sequence)
            if len(admitted) < len(candidates) and request.error is None:
                return

    def _reserve(self, request: Request, sequences: list[Sequence]) -> int:
        """Set memory aside for the sequences' tokens and their next ones. Return how many sequences fit now.

        If they can never fit, this sets `request.error`."""
        lengths, reserve_ahead = {}, self._runner.config.max_out_tokens
        for sequence in sequences:
            remaining = sequence.params.max_new_tokens - sequence.num_generated
            lengths[sequence.cache] = len(sequence.tokens) - 1 + min(remaining, reserve_ahead)
        try:
            count = self._cache_manager.admit(lengths, all_or_none=request.lockstep)
            if count < len(lengths) and self._free_drafts():
                count = self._cache_manager.admit(lengths, all_or_none=request.lockstep)
            return count
        except MemoryError as error:
            request.error = error.with_traceback(None)  # Its frames would keep a step's pages alive.
            return 0

    def _free_drafts(self) -> bool:
        """Free the draft model's caches, and return whether there were any."""
        caches = [sequence.cache for request in self.requests for sequence in request.running if sequence.cache.draft]
        for cache in caches:
            self._cache_manager.free_draft(cache)
        return bool(caches)

    def _grow_reservations(self) -> None:
        """Find memory for sequences that have outgrown theirs, if need be by preempting the newest request."""
        for request in self.requests:
            while outgrown := [seq for seq in request.running if len(seq.tokens) > seq.cache.reserved_length]:
                if self._reserve(request, outgrown) == len(outgrown) or request.error:
                    break
                newest = next(other for other in reversed(self.requests) if other.running)
                self.preempt(newest, newest.running if newest.lockstep else newest.running[-1:])

    def preempt(self, request: Request, sequences: list[Sequence]) -> None:
        """Free the sequences' caches. They wait for memory again, and then recompute their tokens."""
        for sequence in reversed(sequences):
            self._cache_manager.free(sequence.cache)
            sequence.draft, sequence.logits = [], sequence.logits[:1]  # A caller may still need the next token's.
            request.waiting.appendleft(sequence)
        preempted = set(sequences)
        request.running = [sequence for sequence in request.running if sequence not in preempted]

    def preempt_all(self) -> None:
        """Rebuild the queues after Ctrl-C has left them in any state. Every unfinished sequence is preempted."""
        self._admission_order = self.requests.copy()
        for request in self.requests:
            unfinished = [sequence for sequence in request.sequences if not sequence.finish_reason]
            # The finished ones stay among the running, where `remove_finished` finds and releases them.
            request.running = request.sequences.copy()
            request.waiting = deque()
            self.preempt(request, unfinished)

    def remove_finished(self) -> None:
        for request in self.requests:
            if request.error is not None:
                request.waiting.clear()
            if ended := {sequence for sequence in request.running if request.error or sequence.finish_reason}:
                for sequence in filter(ended.__contains__, request.running):
                    self._cache_manager.release(sequence.cache, save_prefix=request.error is None)
                request.running = [sequence for sequence in request.running if sequence not in ended]
        unfinished = [request for request in self.requests if request.running or request.waiting]
        if len(unfinished) < len(self.requests):
            self._admission_order = [request for request in self._admission_order if request in unfinished]
            self.requests = unfinished

    # Sequences with the same prompt prefill it once, and fork

    def _mark_forks(self, request: Request, candidates: list[Sequence]) -> None:
        """Note which candidates will get their prompt's cache from an earlier sequence, and need no memory for it."""
        prompts_in_progress = {sequence.prompt for sequence in request.running if _needs_prompt(sequence)}
        for sequence in candidates:
            self._cache_manager.expect_fork(sequence.cache, sequence.prompt in prompts_in_progress)
            prompts_in_progress.add(sequence.prompt)

    def share_prompt(self, request: Request, parent: Sequence) -> None:
        """If the sequence has just cached its prompt, fork it to the running ones that wait for the same prompt."""
        if parent.num_computed == parent.prompt_length - 1:
            for child in request.sequences_by_prompt[parent.prompt]:
                if child.cache.reserved_length and child.long_rope == parent.long_rope and _needs_prompt(child):
                    self._cache_manager.fork(parent.cache, child.cache)

    def _reuse_prefix(self, request: Request, sequence: Sequence) -> None:
        self._cache_manager.reuse_prefix(sequence.cache)
        self.share_prompt(request, sequence)

    # What the next step runs

    def schedule(self) -> ScheduledBatch:
        """Choose a decode token for each sequence that is ready for one, and fill the rest of the step with prompts."""
        self._grow_reservations()
        self._num_steps += 1
        batch, max_rows = ScheduledBatch([]), self.max_decode_rows
        to_prefill: dict[Request, list[Sequence]] = defaultdict(list)
        for request, sequence in self._ready_sequences():
            if sequence.num_computed < len(sequence.tokens) - 1:
                to_prefill[request].append(sequence)
            elif len(batch.decodes) < max_rows:
                batch.decodes.append(Decode(request, sequence, []))
            else:
                continue  # It keeps its place, and so goes first next time.
            sequence.last_turn = self._num_steps
        if to_prefill:
            # The caller of a lockstep request has no use for a token until all of its prompts have run.
            batch.decodes = [row for row in batch.decodes if not (row.request.lockstep and row.request in to_prefill)]
            oldest_first = (request for request in self.requests if request in to_prefill)
            self._add_prefills(batch, {request: _without_forks(to_prefill[request]) for request in oldest_first})
        return batch

    @property
    def max_decode_rows(self) -> int:
        """A step has at most `chunk_size` tokens (vLLM's `max_num_batched_tokens`). Half are kept for prompts."""
        return min(MAX_LOGIT_ROWS, self._runner.chunk_size // 2)

    @property
    def short_chunk_size(self) -> int:
        return max(self._runner.chunk_size // SHORT_CHUNK_DIVISOR, 1)

    def _ready_sequences(self) -> list[tuple[Request, Sequence]]:
        """Return the sequences that can share the next step, those that have waited longest first.

        A step has one cache layout and one set of RoPE frequencies, so the first sequence decides both."""
        ready = [
            (request, seq)
            for request in self.requests
            if not request.error
            for seq in request.running
            if not seq.awaits_caller
        ]
        if len(ready) < 2:
            return ready
        ready.sort(key=lambda pair: pair[1].last_turn)
        layout, long_rope = ready[0][0].layout, ready[0][1].long_rope
        return [(request, seq) for request, seq in ready if request.layout is layout and seq.long_rope == long_rope]

    def _add_prefills(self, batch: ScheduledBatch, to_prefill: dict[Request, list[Sequence]]) -> None:
        remaining = {
            request: sum(len(sequence.tokens) - sequence.num_computed for sequence in sequences)
            for request, sequences in to_prefill.items()
        }
        for request, budget in _share_budget(self._prefill_budget(batch), remaining).items():
            for sequence in to_prefill[request]:
                if budget <= 0:
                    break
                self._reuse_prefix(request, sequence)  # Another request may have cached it since.
                stop = min(sequence.prefill_stop, sequence.num_computed + budget)
                stop = sequence.prompt.chunk_stop(sequence.num_computed, stop)
                if stop > sequence.num_computed:
                    batch.prefills.append(Prefill(request, sequence, stop))
                    budget -= stop - sequence.num_computed
                if stop == len(sequence.tokens) - 1 and budget > 0 and len(batch.decodes) < self.max_decode_rows:
                    batch.decodes.append(Decode(request, sequence, []))
                    budget -= 1

    def _prefill_budget(self, batch: ScheduledBatch) -> int:
        """Return the number of prompt tokens in this step: a full chunk, unless that would delay another caller who is
        decoding or is about to begin."""
        budget, short = self._runner.chunk_size - len(batch.decodes), self.short_chunk_size
        recently = self._num_steps - STALLED_AFTER_STEPS
        active = [
            request
            for request in self.requests
            if any(not sequence.awaits_caller or sequence.last_turn >= recently for sequence in request.running)
        ]
        if len(active) == 1 or not any(_is_latency_sensitive(request, short) for request in active):
            return budget
        if self._runner.graphs is not None:  # Keep the step small enough for a captured CUDA graph.
            short = min(short, GRAPH_ROWS - len(batch.decodes))
        return min(budget, short)


def _share_budget(budget: int, remaining: dict[Request, int]) -> dict[Request, int]:
    """Divide a step's prompt tokens among requests, which come oldest first with the tokens that they have left.

    The oldest gets half, so that none starves. The rest goes to the shortest first, so that they start soon."""
    oldest, shares = next(iter(remaining)), dict.fromkeys(remaining, 0)
    shares[oldest] = min(budget // 2, remaining[oldest])
    budget -= shares[oldest]
    for request in sorted(remaining, key=remaining.__getitem__):
        extra = min(budget, remaining[request] - shares[request])
        shares[request] += extra
        budget -= extra
    return shares


def _is_latency_sensitive(request: Request, short_prompt: int) -> bool:
    """Tell whether the request is decoding, or has no more than a short prompt to prefill before it does."""
    to_prefill = [max(len(sequence.tokens) - 1 - sequence.num_computed, 0) for sequence in request.running]
    return sum(to_prefill) <= short_prompt or (not request.lockstep and 0 in to_prefill)


def _needs_prompt(sequence: Sequence) -> bool:
    return sequence.num_computed < sequence.prompt_length - 1


def _without_forks(sequences: list[Sequence]) -> list[Sequence]:
    """Keep only the first of the sequences that need the same prompt. The others wait to be forked from it."""
    kept, seen_prompts = [], set()
    for sequence in sorted(sequences, key=lambda sequence: sequence.index):
        if _needs_prompt(sequence):
            if sequence.prompt in seen_prompts:
                continue
            seen_prompts.add(sequence.prompt)
        kept.append(sequence)
    return kept
