"""Continuous batching: which sequences have memory, and which of their tokens the next step runs."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, islice
from typing import Any

from ..cache.paged import PagedView, pages_for
from ..runtime.abi import PAGE_SLOTS
from ..runtime.plan import GRAPH_ROWS
from ..system import budget
from . import step_costs
from .head import MOST_ROWS
from .runner import Runner
from .sequence import Guess, Request, Sequence
from .work import Work

_SHARED_PART = 8  # Beside other requests, prompts get this part of a chunk: their tokens wait for the whole step.
_NEVER = -1
_NOTHING = nullcontext()


class _Preempted(Exception):
    pass


class Scheduler:
    """For one thread at a time. Ranks that make the same calls make the same choices."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._model = runner, runner.model
        self.requests: list[Request] = []
        self._running: list[Sequence] = []
        self._prompt_tokens = 0
        self._view: PagedView | None = None
        self._queued: Work | None = None
        """The next step, if the GPU has it already. It then need not wait while Python hands out the last's tokens."""
        self._whole = True
        """False while its books are being written. If a call finds it so, Ctrl-C has cut an earlier one short."""

    def add(self, request: Request) -> None:
        """The caller has checked the prompts' tokens and positions."""
        self._begin()
        self.requests.append(request)
        self._whole = True

    def cancel(self, request: Request) -> None:
        """Ends a request wherever it stands, and frees its memory."""
        self._begin()
        request.waiting.clear()
        request.keeps_pages = False
        for sequence in request.sequences:
            sequence.done = True
        self._sweep()
        for sequence in request.sequences:
            sequence.pages, sequence.cached, sequence.logits, sequence.twins, sequence.drafter = (), 0, [], [], None
        self._whole = True

    def step(self, arrived: Callable[[], bool] | None = None, unlocked: AbstractContextManager[Any] = _NOTHING) -> bool:
        """Runs one step, inside `unlocked`; false if no sequence was ready. An error goes to the requests that it hit.

        A lone request's long chunk is given up as soon as another has `arrived`.
        """
        self._begin()
        self._sweep()
        self._admit()
        queued, self._queued = self._queued, None
        work = queued or self._choose()
        if ready := bool(work.decoded or work.prompts):
            self._run(work, queued is not None, arrived, unlocked)
        self._sweep()
        self._whole = True
        return ready

    def drop_queued(self) -> None:
        """Gives up the step that is queued, if one is. It holds its pages until it has ended."""
        queued, self._queued = self._queued, None
        if queued is not None:
            queued.wait()

    def _begin(self) -> None:
        if not self._whole:
            for request in self.requests:
                request.error = RuntimeError("Another caller was interrupted in a step that this request shared")
            self.requests, self._running, self._view = [], [], None
            self.drop_queued()
        self._whole = False

    def _run(
        self, work: Work, launched: bool, arrived: Callable[[], bool] | None, unlocked: AbstractContextManager[Any]
    ) -> None:
        def yield_to_arrivals() -> None:
            if arrived and arrived():
                raise _Preempted

        long = sum(stop - each.cached for each, stop in work.prompts) > self._runner.chunk // _SHARED_PART
        pauses = long and arrived and self._runner.device.type == "cpu" and self._runner.ranks.size == 1
        try:
            following = Work(after=work) if self._runner.queues_steps and self._repeats(work, launched) else None
            unlaunched = [each for each in (None if launched else work, following) if each is not None]
            for each in unlaunched:
                self._view = each.prepare(self._view)
            self._whole = True
            with unlocked:
                for each in unlaunched:
                    each.run(self._runner, yield_to_arrivals if pauses else None)
                work.wait()
        except _Preempted:
            work.prompts[0][0].request.preempted = True
        except Exception as error:
            for sequence in work.sequences:
                sequence.request.error = error
        else:
            self._begin()
            work.commit()
            self._queued = following
            for sequence, stop in work.prompts:
                if stop == sequence.prompt_length - 1:
                    self._share_prompt(sequence)
        self._whole = False

    def _repeats(self, work: Work, launched: bool) -> bool:
        """Whether the next step will be one more token of the same sequences, unless one of them meets an end token."""
        sequences = [each for each, draft in work.decoded if not draft and not each.rules.from_logits]
        # A step that was queued ran tokens that nobody had checked, or looked for drafts after.
        if launched and not all([self._can_go_on(each) for each in sequences]):
            return False
        if work.prompts or sequences != self._running:
            return False
        for each in sequences:
            length = len(each.tokens)
            last = each.made + 1 >= each.rules.new_tokens or self._model.room_after(each.first_position + length) < 1
            if last or length >= each.reserved * PAGE_SLOTS:
                return False
        trial: list[tuple[Sequence, list[int]]] = [(each, []) for each in sequences]
        if launched:
            self._draft(trial)
        return not any(draft for _, draft in trial)

    def _sweep(self) -> None:
        """Retires the sequences that are done, and the requests that have no others."""
        for request in self.requests:
            if request.error is not None:
                request.waiting.clear()
        ended = [each for each in self._running if each.done or each.request.error is not None]
        for sequence in ended:
            self._share_prompt(sequence)
            sequence.request.running -= 1
            if not sequence.request.keeps_pages:
                sequence.pages = ()
        if ended:
            gone = set(ended)
            self._running, self._view = [each for each in self._running if each not in gone], None
            if self._queued is not None and set(self._queued.sequences).isdisjoint(self._running):
                self.drop_queued()
        self.requests = [each for each in self.requests if each.running or each.waiting]

    def _share_prompt(self, sequence: Sequence) -> None:
        """Offers what it has cached to later requests, and to its twins."""
        if sequence.request.reuses_prefixes and sequence.request.error is None:
            self._runner.prefixes.keep(sequence)
        for twin in sequence.twins:
            twin.share(sequence.pages, min(sequence.cached, sequence.prompt_length - 1))
            twin.long_rope, twin.waits_for_twin = sequence.long_rope, False
        sequence.twins = []

    def _admit(self) -> None:
        """In order of arrival: a request that must wait for memory is not overtaken."""
        for request in self.requests:
            if not request.waiting:
                continue
            wave = list(islice(request.waiting, None if request.together else MOST_ROWS - request.running))
            count = self._fitting(request, wave) if wave else 0
            for sequence in wave[: max(count, 0)]:
                request.waiting.popleft()
                request.running += 1
                self._running.append(sequence)
                sequence.reserved = self._pages_wanted(sequence)
                if not sequence.cached:
                    sequence.long_rope = self._model.is_long(sequence.first_position + len(sequence.tokens))
                self._reuse(sequence)
                sequence.due = self._prompt_tokens + len(sequence.tokens) - sequence.cached
            if _NEVER < count < len(wave):
                return

    def _pages_wanted(self, sequence: Sequence) -> int:
        ahead = min(sequence.rules.new_tokens - sequence.made, self._runner.config.max_out_tokens)
        return pages_for(len(sequence.tokens) - 1 + ahead)

    def _fitting(self, request: Request, wave: list[Sequence]) -> int:
        """How many of them there is memory for now. If there never will be, the request fails."""
        page = request.layout.nbytes
        sizes = list(accumulate(page * (self._pages_wanted(each) - _pages_had(each)) for each in wave))
        least = sizes[-1] if request.together else sizes[0]
        promised = sum((each.reserved - _pages_had(each)) * each.request.layout.nbytes for each in self._running)
        free = budget.available(promised + sizes[-1], self._runner.device)
        if promised + sizes[-1] > free and self._runner.prefixes.nbytes:
            self._runner.prefixes.clear()
            free = budget.available(promised + sizes[-1], self._runner.device)
        count = bisect_right(sizes, free - promised) if least <= free - promised else 0
        if least > free + sum(len(each.pages) * each.request.layout.nbytes for each in self._running):
            count = _NEVER
        if (count := self._runner.ranks.all_min(count)) == _NEVER:
            request.error = budget.refusal(least, free, "The KV cache")
        return count

    def _reuse(self, sequence: Sequence) -> None:
        if sequence.request.reuses_prefixes and not sequence.waits_for_twin and self._runner.config.prefix_cache_mb:
            pages, length = self._runner.prefixes.find(sequence)
            if (length := self._runner.ranks.all_min(length)) > sequence.cached:
                sequence.share(pages, length)
                if length == sequence.prompt_length - 1:
                    self._share_prompt(sequence)

    def _choose(self) -> Work:
        """Generated tokens first, then prompts, those due first. A step has one kind of cache and of frequencies."""
        work, chunk = Work(), self._runner.chunk
        ready = [each for each in self._running if not (each.logits or each.waits_for_twin) and self._can_go_on(each)]
        if not ready:
            return work
        kind = ready[0].request.layout, ready[0].long_rope
        alike = [each for each in ready if (each.request.layout, each.long_rope) == kind]
        prompts = [each for each in alike if each.cached < len(each.tokens) - 1]
        held = {each.request for each in prompts if each.request.together}
        most_rows = self._most_rows
        decoding = [each for each in alike if each.cached == len(each.tokens) - 1 and each.request not in held]
        decoding = decoding[:most_rows]

        alone = len(self.requests) == 1 and not self.requests[0].preempted
        shared = max(chunk // _SHARED_PART, 1)
        if self._runner.graphs is not None:
            shared = min(shared, GRAPH_ROWS - len(decoding))
        room = min(chunk - len(decoding), chunk if alone else shared)
        for sequence in sorted(prompts, key=lambda each: each.due):
            if room <= 0:
                break
            self._reuse(sequence)
            last = len(sequence.tokens) - 1
            stop = min(last, sequence.cached + room)
            if stop > sequence.cached:
                work.prompts.append((sequence, stop))
                room -= stop - sequence.cached
                self._prompt_tokens += stop - sequence.cached
            if stop == last and room > 0 and len(decoding) < most_rows:
                decoding.append(sequence)
                room -= 1

        work.decoded = [(each, []) for each in decoding]
        if not work.prompts:
            self._draft(work.decoded)
        if len(decoding) + len(prompts) < len(ready) or len(alike) < len(ready):  # The others go first next time.
            served = set(work.sequences)
            self._running.sort(key=served.__contains__)
        return work

    @property
    def _most_rows(self) -> int:
        return min(MOST_ROWS, self._runner.chunk // 2)

    def _can_go_on(self, sequence: Sequence) -> bool:
        """Checks a token that was appended, and finds memory for the next ones."""
        if sequence.done or sequence.request.error is not None:
            return False
        if not sequence.made:
            return True
        length = sequence.first_position + len(sequence.tokens)
        try:
            self._model.check_token(sequence.tokens[-1], length - 1)
        except ValueError as error:
            sequence.request.error = error
            return False
        if not sequence.long_rope and self._model.is_long(length):  # Every key must be made again.
            sequence.share((), 0)
            sequence.long_rope = True
        if len(sequence.tokens) > sequence.reserved * PAGE_SLOTS:
            sequence.reserved = len(sequence.pages)
            if self._fitting(sequence.request, [sequence]) < 1:
                sequence.request.error = sequence.request.error or MemoryError(
                    "Other requests hold the memory that the KV cache needs to grow: raise max_out_tokens, so that "
                    "they wait for theirs"
                )
                return False
            sequence.reserved = self._pages_wanted(sequence)
        return True

    def _draft(self, decoded: list[tuple[Sequence, list[int]]]) -> None:
        """Gives the arithmetic that a step of few rows leaves idle to the likeliest guesses of any sequence."""
        room = min(step_costs.MOST_ROWS, self._most_rows) - len(decoded)
        guesses = [(guess, draft) for sequence, draft in decoded for guess in self._guesses(sequence, room)]
        if guesses:
            guesses.sort(key=lambda each: -each[0].chance)
            count = self._runner.step_costs.worthwhile(len(decoded), [guess.chance for guess, _ in guesses[:room]])
            for guess, draft in guesses[:count]:
                draft.append(guess.token)

    def _guesses(self, sequence: Sequence, most: int) -> list[Guess]:
        if sequence.drafter is None or most <= 0:
            return []
        length = sequence.first_position + len(sequence.tokens)
        most = min(most, sequence.rules.new_tokens - sequence.made - 1, self._model.room_after(length))
        guesses = sequence.drafter.propose(sequence, most) if most > 0 else []
        return guesses if all(0 <= each.token < self._model.vocabulary for each in guesses) else []


def _pages_had(sequence: Sequence) -> int:
    """Those that need no more memory: its own, or the whole ones that it will get from its twin."""
    if sequence.waits_for_twin:
        return (sequence.prompt_length - 1) // PAGE_SLOTS
    return len(sequence.pages) if sequence.owns_last_page else sequence.cached // PAGE_SLOTS
