"""`SharedEngine`: lets many threads generate on one `EngineCore`, so that their tokens share steps.

There is no background thread. One of the callers that are waiting, the driver, runs the steps for all of them. It stays
the driver for as long as it can, since each thread has its own team of OpenMP workers and an idle team spins.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, Self

import torch

from ..cache.manager import held_bytes
from ..cache.state import CacheState
from ..ops.plan.sample_batch import Sample
from .core import EngineCore
from .request import Request, Sequence, StepOutput
from .runner import Runner
from .sampler import MAX_LOGIT_ROWS

MEMORY_POLL_SECONDS = 0.05
MIN_GRACE_SECONDS = 0.002
STALL_SECONDS = 1.0
"""A caller that stays in its own code for this long loses its memory, if another is waiting for it."""


class Load(NamedTuple):
    running: int
    waiting: int
    """The numbers of sequences with and without memory."""
    kv_bytes: int


class RequestHandle:
    """A caller's side of a running request. Methods that wait may run steps, and raise the request's error."""

    def __init__(self, engine: "SharedEngine", request: Request) -> None:
        self._engine, self.request = engine, request
        self.thread, self.wakeup = threading.get_ident(), threading.Condition(engine.lock)
        self.condition: Callable[[], bool] | None = None
        """What the caller is waiting for; None while it runs its own code."""
        self.left_at = 0.0
        """When it last returned to its own code."""
        self.responsive = True
        """Whether it came back quickly from there, so that a step is worth delaying for it."""

    @property
    def is_waiting(self) -> bool:
        return self.condition is not None and self.request.error is None and not self.condition()

    def wait(self, condition: Callable[[], bool]) -> None:
        self._engine.wait(self, condition)

    def wait_until_finished(self) -> None:
        self.wait(lambda: self.request.finished)

    def next_outputs(self) -> list[StepOutput]:
        """Wait for new tokens and return them. The list is empty if the request has finished, or if a sequence is
        waiting for the caller to choose its token."""
        request = self.request
        self.wait(lambda: bool(request.updated) or request.finished or bool(self.awaiting_tokens()))
        return self.take_outputs()

    def take_outputs(self) -> list[StepOutput]:
        """Return the new tokens, without waiting for any."""
        with self._engine.lock:
            return self.request.take_outputs()

    def awaiting_tokens(self) -> list[Sequence]:
        """Return the sequences that hold logits and need a token from `append`. This does not block."""
        with self._engine.lock:
            preempted = islice(self.request.waiting, MAX_LOGIT_ROWS)  # They stand first in the queue.
            return [sequence for sequence in (*self.request.running, *preempted) if sequence.awaits_caller]

    def next_logits(self) -> torch.Tensor:
        """Wait for every sequence's logits, and return them as a new fp32 `[sequences, vocabulary]` tensor."""
        sequences = self.request.sequences
        self.wait(lambda: all(sequence.awaits_caller for sequence in reversed(sequences)))
        with self._engine.lock:
            return torch.stack([sequence.logits[0] for sequence in sequences])

    def append(self, samples: dict[Sequence, Sample]) -> None:
        """Give sequences that wait with their logits the tokens that the caller has chosen."""
        with self._engine.lock:
            self._engine.core.append(self.request, samples)

    def reorder(self, parents: list[int]) -> None:
        with self._engine.lock:
            self._engine.core.reorder(self.request, parents)

    def abort(self, sequences: list[Sequence]) -> None:
        with self._engine.lock:
            self._engine.core.abort_sequences(self.request, sequences)

    def cache_states(self) -> list[CacheState]:
        """Return the caches of a request with `keep_cache`, whose sequences have all finished or have logits."""
        sequences = self.request.sequences
        while True:
            self.wait(lambda: all(sequence.awaits_caller or sequence.finish_reason for sequence in sequences))
            with self._engine.lock:
                preempted = [seq for seq in sequences if seq.awaits_caller and seq.num_computed < len(seq.tokens)]
                if not preempted:
                    return [sequence.cache.state for sequence in sequences]
                for sequence in preempted:
                    sequence.logits = []  # It then runs again, which fills its cache.


class _Unlocked:
    """Releases a lock for the time of a `with` block."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, *error: Any) -> None:
        if not self._lock._is_owned():
            self._lock.acquire()


class SharedEngine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def _reset(self) -> None:
        self.core, self.lock = EngineCore(self.runner), threading.RLock()
        self._unlocked = _Unlocked(self.lock)
        self._handles: list[RequestHandle] = []
        self._driver: RequestHandle | None = None
        self._in_step, self._has_arrivals = False, False
        self._last_step_end, self._grace_seconds = 0.0, MIN_GRACE_SECONDS
        self._process = os.getpid()

    @contextmanager
    def submit(self, request: Request) -> Iterator[RequestHandle]:
        """Run a request for the time of a `with` block. Leaving the block ends it, and frees its memory."""
        if self._process != os.getpid():  # A forked child has none of the other threads.
            self._reset()
        handle = RequestHandle(self, request)
        try:
            with self.lock:
                self._handles.append(handle)
                self._has_arrivals = True
                self.core.add(request)
            yield handle
        finally:
            with self.lock:
                self._handles = [other for other in self._handles if other is not handle]
                if self._driver is handle:
                    self._driver, self._in_step = None, False
                self.core.abort(request)
                self._wake_satisfied_callers()
                self._wake_a_driver()

    def step(self, between_layers: Callable[[], None] | None = None) -> bool:
        """Run one step for a caller with a loop of its own, such as a server. Return false if none could run.

        A long step calls `between_layers` without the lock, and is abandoned if a request has been submitted."""
        with self.lock:
            return not self._in_step and self._step(None, between_layers)

    def share_memory_with(self, other: "SharedEngine") -> None:
        """Use another model's prefix cache, and count its reservations. One thread must run the steps of both."""
        self.runner.prefix_cache = other.runner.prefix_cache
        self.core.cache_manager.share_memory_with(other.core.cache_manager)

    def load(self) -> Load:
        with self.lock:
            requests = self.core.scheduler.requests
            running = [sequence.cache for request in requests for sequence in request.running]
            return Load(len(running), sum(len(request.waiting) for request in requests), held_bytes(set(running)))

    def wait(self, handle: RequestHandle, condition: Callable[[], bool]) -> None:
        with self.lock:
            handle.condition = condition
            if len(self._handles) > 1:
                handle.responsive = not handle.left_at or time.monotonic() - handle.left_at < self._grace_seconds
                self._wake_a_driver()
            try:
                while handle.is_waiting:
                    if (delay := self._delay_before_step(handle)) > 0:
                        handle.wakeup.wait(delay)
                    elif not self._step(handle) and handle.is_waiting and not self._resolve_memory_stall(handle):
                        handle.wakeup.wait(MEMORY_POLL_SECONDS)
            finally:
                handle.condition, handle.left_at = None, time.monotonic()
                self._wake_a_driver()
            if handle.request.error is not None and not condition():
                raise handle.request.error

    def _delay_before_step(self, handle: RequestHandle) -> float:
        """Return how long this caller should sleep, unless it is woken, before it may run a step."""
        driver = self._driver
        if self._in_step or (driver is not None and driver is not handle and driver.is_waiting):
            return STALL_SECONDS  # The driver wakes it sooner, unless Ctrl-C comes between.
        # Callers that are choosing a token would miss a step that began now, and the driver would lose its role.
        expected = [
            other
            for other in self._handles
            if other.responsive
            and not other.is_waiting
            and (other is driver or other.request.sequences[-1].awaits_caller)
        ]
        if expected and (delay := self._last_step_end + self._grace_seconds - time.monotonic()) > 0:
            return delay
        for other in expected:
            other.responsive = False
        return 0

    def _step(self, handle: RequestHandle | None, between_layers: Callable[[], None] | None = None) -> bool:
        def has_arrivals() -> bool:
            if between_layers is not None:
                between_layers()
            return self._has_arrivals

        start = time.monotonic()
        self._driver, self._in_step, self._has_arrivals = handle, True, False
        try:
            return self.core.step(has_arrivals, self._unlocked)
        finally:
            self._unlocked.__exit__()  # Ctrl-C may have come while the lock was changing hands.
            self._in_step, self._last_step_end = False, time.monotonic()
            self._grace_seconds = max((self._last_step_end - start) / 2, MIN_GRACE_SECONDS)
            self._wake_satisfied_callers()

    def _resolve_memory_stall(self, handle: RequestHandle) -> bool:
        """Deal with callers that hold the memory which this one needs, and are not coming back soon: their streamer may
        have made this very call. Return false if there is nothing to do but wait."""
        others = [other for other in self._handles if other is not handle and handle.request.waiting]
        stalled = [
            other
            for other in others
            if other.condition is None
            and (other.thread == handle.thread or time.monotonic() - other.left_at > STALL_SECONDS)
        ]
        if victim := next((other for other in stalled if other.request.running), None):
            self.core.preempt(victim.request)
            return True
        holders = [other for other in others if any(seq.num_computed for seq in other.request.sequences)]
        if holders and all(other in stalled and other.request.finished for other in holders):
            handle.request.error = MemoryError("The KV cache does not fit beside the cache that another call returns")
            return True
        return False

    def _wake_satisfied_callers(self) -> None:
        for handle in self._handles:
            if handle.condition is not None and not handle.is_waiting:
                handle.wakeup.notify()

    def _wake_a_driver(self) -> None:
        if not self._in_step and (waiting := [handle for handle in self._handles if handle.is_waiting]):
            (self._driver if self._driver and self._driver in waiting else waiting[0]).wakeup.notify()
