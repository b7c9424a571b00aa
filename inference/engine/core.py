"""`EngineCore`: the generation loop. Each step asks the scheduler for a batch, runs it, and commits its results."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from ..cache.manager import CacheManager
from ..cache.mtp import MAX_UNREAD_STATES
from ..cache.prefix import Namespace
from ..ops.plan.sample_batch import Sample
from .batch import Decode, ScheduledBatch
from .draft_model import ModelDrafter
from .learned_drafter import MAX_SEQUENCES, LearnedDrafter
from .mtp_drafter import MtpDrafter
from .request import Request, Sequence
from .runner import Runner
from .sampler import NOT_FINITE
from .scheduler import Scheduler
from .speculative import add_drafts, would_draft

_NO_LOCK = nullcontext()


class _ChunkAbandoned(Exception):
    pass


class EngineCore:
    """Not thread-safe; `SharedEngine` makes it so. The ranks of a sharded model must make the same calls.

    Ctrl-C may interrupt any method halfway. A sequence's tokens are always valid, and all else can be recomputed from
    them. So the next call notices the interruption and preempts every sequence, and other callers lose only time."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._model = runner, runner.model
        self.cache_manager = CacheManager(runner.prefix_cache, runner.chunk_size, runner.ranks.all_min)
        self.scheduler = Scheduler(runner, self.cache_manager)
        self._mtp = None if runner.mtp is None else MtpDrafter(runner, runner.mtp)
        self._model_drafters: WeakKeyDictionary[Runner, ModelDrafter] = WeakKeyDictionary()
        self._launched_ahead: ScheduledBatch | None = None
        """The next step, if the GPU has it already. The GPU then works while Python handles the last step's tokens."""
        self._updating = False
        """True while queues and caches are being changed. If a call finds it true, an earlier one was interrupted."""
        self._num_recoveries = 0
        self._abandoned_last_chunk = False

    def add(self, request: Request) -> None:
        """Queue a request. The caller has checked its prompts' token ids and positions."""
        self._begin_update()
        for sequence in request.sequences:
            sequence.long_rope = self._model.uses_long_rope(sequence.next_position)
            sequence.cache.namespace = self._prefix_namespace(request, sequence, sequence.long_rope)
            if sequence.drafter is not None and self._runner.config.speculate:
                sequence.draft_model = sequence.draft_model or self._runner.draft_model
        self.scheduler.add(request)
        self._end_update()

    def abort(self, request: Request) -> None:
        """End a request wherever it stands, and free all of its memory."""
        self._begin_update()
        for sequence in request.sequences:
            sequence.aborted = True
        request.waiting.clear()
        self._remove_finished()
        for sequence in request.sequences:
            self.cache_manager.free(sequence.cache)
            sequence.logits, sequence.drafter = [], None
        self._end_update()

    def abort_sequences(self, request: Request, sequences: list[Sequence]) -> None:
        self._begin_update()
        for sequence in sequences:
            sequence.aborted = True
        self._remove_ended(request, sequences)
        self._end_update()

    def preempt(self, request: Request) -> None:
        """Free a request's memory for others. It goes on later, with the same tokens."""
        self._begin_update()
        self.drop_launched_step()
        self.scheduler.preempt(request, request.running)
        self._end_update()

    def append(self, request: Request, samples: dict[Sequence, Sample]) -> None:
        """Give sequences with `return_logits` the tokens that their caller has chosen."""
        self._begin_update()
        for sequence, sample in samples.items():
            if accepted := self._append(request, sequence, sample, sequence.draft[:1]):
                self.cache_manager.commit(sequence.cache, len(sequence.tokens))
            sequence.draft, sequence.logits = (sequence.draft[1:], sequence.logits[1:]) if accepted else ([], [])
        if request.error or any(sequence.finish_reason for sequence in samples):
            self._remove_ended(request, samples)
        self._end_update()

    def reorder(self, request: Request, parents: list[int]) -> None:
        """Make each sequence continue the one at its index in `parents`, as beam search does. All have `logits`."""
        self._begin_update()
        tokens = [request.sequences[parent].tokens.copy() for parent in parents]
        for sequence, parent_tokens in zip(request.sequences, tokens, strict=True):
            sequence.set_tokens(parent_tokens)
        self.cache_manager.reorder([sequence.cache for sequence in request.sequences], parents)
        self._end_update()

    def step(
        self, has_arrivals: Callable[[], bool] | None = None, unlocked: AbstractContextManager[Any] = _NO_LOCK
    ) -> bool:
        """Run one step, and return false if no sequence was ready. An error is stored in the requests that it hit.

        The model runs inside `unlocked`. A long chunk of prompts is abandoned as soon as `has_arrivals` is true, so
        that a new caller need not wait for it."""
        self._begin_update()
        self.scheduler.admit()
        launched, self._launched_ahead = self._launched_ahead, None
        batch = launched or self.scheduler.schedule()
        if has_work := bool(batch):
            if launched is None and not batch.prefills:
                add_drafts(batch.decodes, self._runner, self.scheduler.max_decode_rows, self._drafters(batch))
            self._execute(batch, launched is not None, has_arrivals, unlocked)
        self._remove_finished()
        self._end_update()
        return has_work

    def drop_launched_step(self) -> None:
        """Drop the step that the GPU has been given in advance, if any. It holds its pages until it has ended."""
        launched, self._launched_ahead = self._launched_ahead, None
        if launched is not None:
            launched.wait()

    def _begin_update(self) -> None:
        """Call this before changing queues or caches, and `_end_update` after. An interrupt skips the latter."""
        if self._updating:
            self._recover_from_interrupt()
        self._updating = True

    def _end_update(self) -> None:
        self._updating = False

    def _recover_from_interrupt(self) -> None:
        self._num_recoveries += 1
        self.drop_launched_step()
        self.scheduler.preempt_all()
        for request in self.scheduler.requests:
            for sequence in request.waiting:
                self._prepare_last_token(request, sequence)
        self._remove_finished()

    def _execute(
        self,
        batch: ScheduledBatch,
        was_launched: bool,
        has_arrivals: Callable[[], bool] | None,
        unlocked: AbstractContextManager[Any],
    ) -> None:
        def yield_to_arrivals() -> None:
            if has_arrivals and has_arrivals():
                raise _ChunkAbandoned

        between_layers = yield_to_arrivals if batch.prefills and has_arrivals and self._may_abandon(batch) else None
        self._abandoned_last_chunk, num_recoveries = False, self._num_recoveries
        following = self._step_to_launch_ahead(batch, was_launched)
        to_launch = [step for step in (None if was_launched else batch, following) if step is not None]
        succeeded = False
        try:
            for step in to_launch:
                step.prepare(self._runner, self.cache_manager)
                self._keep_states_for_mtp(step)
            self._end_update()
            with unlocked:
                for step in to_launch:
                    step.run(self._runner, between_layers)
                batch.wait()
            succeeded = True
        except _ChunkAbandoned:
            self._abandoned_last_chunk = True
        except Exception as error:
            for request in batch.requests.values():
                request.error = error
        self._begin_update()
        self._launched_ahead = following
        # If another thread was interrupted while the model ran, the batch's caches have been freed.
        if succeeded and self._num_recoveries == num_recoveries:
            self._commit(batch)
        else:
            self.drop_launched_step()

    def _drafters(self, batch: ScheduledBatch) -> list[LearnedDrafter]:
        """Return the drafters of the step's draft models, and of the prediction head if there is one."""
        models = {seq.draft_model.runner: seq.draft_model for _, seq, _ in batch.decodes if seq.draft_model}
        for runner, model in models.items():
            if runner not in self._model_drafters:
                self._model_drafters[runner] = ModelDrafter(self._runner, model, self.cache_manager)
        return [*filter(None, [self._mtp]), *(self._model_drafters[runner] for runner in models)]

    def _keep_states_for_mtp(self, batch: ScheduledBatch) -> None:
        """Have the step keep the hidden states that the head can use. Those of decode rows are computed anyway. Those
        of a prompt cost the rest of the last layer, so only its end gets them, and only while the head does well."""
        if self._mtp is None or not self._runner.config.speculate:
            return
        if sum(len(request.running) for request in self.scheduler.requests) > MAX_SEQUENCES:
            return
        for prefill in batch.prefills:
            sequence = prefill.sequence
            will_draft = _uses_mtp(sequence) and sequence.params.max_new_tokens - sequence.num_generated > 2
            if will_draft and self._mtp.is_promising(sequence):
                batch.keep_hidden_states(prefill, first_token=len(sequence.tokens) - MAX_UNREAD_STATES)
        for decode in batch.decodes:
            if _uses_mtp(decode.sequence):
                batch.keep_hidden_states(decode)

    def _may_abandon(self, batch: ScheduledBatch) -> bool:
        """Only an unsharded CPU model can stop between layers. To make progress, two chunks in a row are never lost."""
        can_stop = self._runner.device.type == "cpu" and self._runner.ranks.size == 1
        return (
            can_stop and not self._abandoned_last_chunk and batch.num_prefill_tokens > self.scheduler.short_chunk_size
        )

    def _step_to_launch_ahead(self, batch: ScheduledBatch, was_launched: bool) -> ScheduledBatch | None:
        """Return the step after `batch`, if it will decode the same sequences again unless one of them stops."""
        if not self._runner.launches_ahead or batch.prefills:
            return None
        if len(batch.decodes) != sum(len(request.running) for request in self.scheduler.requests):
            return None
        for request, sequence, draft in batch.decodes:
            params = sequence.params
            needs_token_on_host = draft or params.return_logits or sequence.token_mask
            ends = request.error or sequence.finish_reason or sequence.num_generated + 1 >= params.max_new_tokens
            has_room = (
                len(sequence.tokens) < sequence.cache.reserved_length
                and self._model.positions_left(sequence.next_position) > 0
            )
            if needs_token_on_host or ends or not has_room or sequence.num_computed + 1 < len(sequence.tokens):
                return None
        # Such a step has no drafts, so stop launching ahead when speculation would be faster.
        max_rows = self.scheduler.max_decode_rows
        if was_launched and would_draft(batch.decodes, self._runner, max_rows, self._drafters(batch)):
            return None
        return ScheduledBatch([Decode(request, sequence, []) for request, sequence, _ in batch.decodes], previous=batch)

    def _commit(self, batch: ScheduledBatch) -> None:
        for sequence, start, hidden in batch.hidden_states:
            if sequence.cache.reserved_length:  # Else another thread has ended it, and freed its memory.
                sequence.cache.mtp.add(start, hidden)
        for request, sequence, stop in batch.prefills:
            if request.error is None and not sequence.aborted:
                self.cache_manager.commit(sequence.cache, stop)
                self.scheduler.share_prompt(request, sequence)
        stop = 0
        for request, sequence, draft in batch.decodes:
            start, stop = stop, stop + 1 + len(draft)
            if request.error is not None or sequence.finish_reason:
                continue
            if sequence.params.return_logits:
                self.cache_manager.commit(sequence.cache, len(sequence.tokens))
                sequence.draft, sequence.logits = draft, batch.logits[start:stop]
                continue
            for index, sample in enumerate(batch.samples[start:stop]):
                self.cache_manager.commit(sequence.cache, len(sequence.tokens))
                if not self._append(request, sequence, sample, draft[index : index + 1]):
                    break

    def _append(self, request: Request, sequence: Sequence, sample: Sample, drafted: list[int]) -> bool:
        """Append a token. Return true if it is the one in `drafted`, so that the step has already run it."""
        if sample.token_id < 0:
            request.error = FloatingPointError(NOT_FINITE)
            return False
        request.updated[sequence] = None
        sequence.append(*sample)
        if sequence.finish_reason:
            return False
        self._prepare_last_token(request, sequence)
        return drafted == [sample.token_id]

    def _prepare_last_token(self, request: Request, sequence: Sequence) -> None:
        """Check that the model can run the sequence's last token, and switch to longrope if that token needs it."""
        try:
            self._model.check_token(sequence.tokens[-1], sequence.next_position - 1)
        except ValueError as error:
            request.error = error.with_traceback(None)  # Its frames would keep a step's pages alive.
        if not sequence.long_rope and self._model.uses_long_rope(sequence.next_position):
            # Every key must be made again with the new frequencies.
            if sequence in request.running:
                self.scheduler.preempt(request, [sequence])
            sequence.prefill_length = len(sequence.tokens) - 1
            sequence.cache.namespace = self._prefix_namespace(request, sequence, long_rope=True)
            sequence.long_rope = True

    def _prefix_namespace(self, request: Request, sequence: Sequence, long_rope: bool) -> Namespace | None:
        """Return everything besides its tokens that a sequence's cache depends on, or None to keep it to itself."""
        prompt = sequence.prompt
        if (
            prompt.past
            or prompt.encoder_input
            or not (request.use_prefix_cache and self._runner.config.prefix_cache_mb)
        ):
            return None
        keeps_all_pages = not sequence.cache.evict_windows and self._model.stack.has_window
        adapter = "" if prompt.adapter is None else prompt.adapter.digest
        model = id(self._runner), str(request.layout.dtype), adapter  # Several models may share a prefix cache.
        return *model, keeps_all_pages, long_rope, prompt.first_position, prompt.cache_salt

    def _remove_ended(self, request: Request, sequences: Iterable[Sequence]) -> None:
        """Remove sequences that their caller has ended. Those that have no memory are in the waiting queue."""
        if any(sequence.finish_reason and not sequence.cache.reserved_length for sequence in sequences):
            request.waiting = deque(sequence for sequence in request.waiting if not sequence.finish_reason)
        self._remove_finished()

    def _remove_finished(self) -> None:
        self.scheduler.remove_finished()
        launched = self._launched_ahead
        if launched and all(request.error or sequence.finish_reason for request, sequence, _ in launched.decodes):
            self.drop_launched_step()


def _uses_mtp(sequence: Sequence) -> bool:
    """A draft model takes the place of a multi-token prediction head."""
    return sequence.drafter is not None and sequence.draft_model is None
