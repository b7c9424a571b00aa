"""Threads that share a scheduler. One of those that wait runs the steps for all, so a lone caller needs no thread.

The same one drives for as long as it can, since each thread has its own team of OpenMP workers and an idle team spins.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from .runner import Runner
from .scheduler import Scheduler
from .sequence import Request

_POLL_SECONDS = 0.05  # While a request waits for memory.
_LEAST_PATIENCE = 0.002


class _Caller:
    def __init__(self, request: Request, lock: Any) -> None:
        self.request, self.wake = request, threading.Condition(lock)
        self.until: Callable[[], bool] | None = None
        """What it waits for; None while it runs its own code."""
        self.prompt = True
        """Whether it came back in time from there, and so is worth waiting for."""
        self.left = 0.0

    def is_served(self) -> bool:
        return self.until is None or self.request.error is not None or self.until()


class _Unlocked:
    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, *error: Any) -> None:
        if not self._lock._is_owned():
            self._lock.acquire()


class Callers:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def _reset(self) -> None:
        self._scheduler, self._lock = Scheduler(self._runner), threading.RLock()
        self._unlocked = _Unlocked(self._lock)
        self._callers: list[_Caller] = []
        self._driver: _Caller | None = None
        self._stepping = False
        """Whether the driver is in a step."""
        self._stepped, self._patience = 0.0, _LEAST_PATIENCE
        self._process = os.getpid()

    @contextmanager
    def running(self, request: Request) -> Iterator[Callable[[Callable[[], bool]], None]]:
        """Gives `wait(until)`, which returns when that is true or raises the request's error. Leaving cancels it."""
        if self._process != os.getpid():  # A forked child has none of the other threads.
            self._reset()
        caller = _Caller(request, self._lock)
        try:
            with self._lock:
                self._callers.append(caller)
                self._scheduler.add(request)
            yield lambda until: self._wait(caller, until)
        finally:
            with self._lock:
                self._callers = [each for each in self._callers if each is not caller]
                if self._driver is caller:
                    self._driver, self._stepping = None, False
                self._scheduler.cancel(request)
                self._wake_the_served()
                self._wake_a_driver()

    def _wait(self, caller: _Caller, until: Callable[[], bool]) -> None:
        with self._lock:
            caller.until = until
            if len(self._callers) > 1:
                caller.prompt = not caller.left or time.monotonic() - caller.left < self._patience
                self._wake_a_driver()
            try:
                while not caller.is_served():
                    if (delay := self._delay(caller)) is None or delay > 0:
                        caller.wake.wait(delay)
                    elif not self._step(caller) and not caller.is_served():
                        caller.wake.wait(_POLL_SECONDS)
            finally:
                caller.until, caller.left = None, time.monotonic()
                self._wake_a_driver()
            if caller.request.error is not None and not until():
                raise caller.request.error

    def _delay(self, caller: _Caller) -> float | None:
        """Until this caller should run a step; None if another will."""
        driver = self._driver
        if self._stepping or (driver not in (None, caller) and not driver.is_served()):  # type: ignore[union-attr]
            return None
        prompt = [each for each in self._callers if each.prompt and each.is_served()]
        expected = [each for each in prompt if each is driver or _holds_logits(each.request)]
        if expected and (delay := self._stepped + self._patience - time.monotonic()) > 0:
            return delay
        for each in expected:
            each.prompt = False
        return 0

    def _step(self, caller: _Caller) -> bool:
        start = time.monotonic()
        self._driver, self._stepping = caller, True
        try:
            return self._scheduler.step(lambda: len(self._callers) > 1, self._unlocked)
        finally:
            self._unlocked.__exit__()  # Ctrl-C may have come while the lock was changing hands.
            self._stepping, self._stepped = False, time.monotonic()
            self._patience = max((self._stepped - start) / 2, _LEAST_PATIENCE)
            self._wake_the_served()

    def _wake_the_served(self) -> None:
        for each in self._callers:
            if each.until is not None and each.is_served():
                each.wake.notify()

    def _wake_a_driver(self) -> None:
        if not self._stepping:
            waiting = [each for each in self._callers if not each.is_served()]
            if waiting:
                (self._driver if self._driver in waiting else waiting[0]).wake.notify()  # type: ignore[union-attr]


def _holds_logits(request: Request) -> bool:
    """If so, its next token misses any step that begins before it has been chosen."""
    return bool(request.sequences[-1].logits)
