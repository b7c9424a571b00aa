"""The thread that runs every model, so that they share one team of OpenMP threads and get equal time on it.

Under a launcher, the first rank tells the others of every job.
"""

import queue
import time
from collections.abc import Callable, Iterable
from contextvars import copy_context
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from greenlet import getcurrent, greenlet

from ..distributed.ranks import Ranks
from ..system import cooperative

_IDLE_SECONDS = 1.0  # The other ranks must hear from the first within their time limit.
Listener = Callable[[Any], None]


class Listeners(dict[int, Listener]):
    """Who waits for each job, by its key. Only the first rank has any."""

    def tell(self, key: int, event: Any) -> None:
        if listener := self.get(key):
            listener(event)


class Service(Protocol):
    """Works on jobs of one kind. It tells a job's listener of each result, or of an exception that ends the job."""

    jobs: dict[int, Any]
    """The unfinished jobs, by key."""

    def add(self, key: int, job: Any) -> None: ...

    def cancel(self, key: int, choice: int | None = None) -> None:
        """End a job, or one choice of a job that has several."""

    def step(self, listeners: Listeners) -> bool:
        """Do a piece of work, and return false if none could be done. A long step calls `cooperative.pause` often.
        Other services then run, and `add` and `cancel` may be called on this one."""


class _Add(NamedTuple):
    key: int
    service: int
    job: Any


class _Cancel(NamedTuple):
    key: int
    choice: int | None = None


_Message = _Add | _Cancel | None
"""None stops the worker."""


class _Task:
    """Runs a service's steps in a coroutine, so that they can pause."""

    def __init__(self, service: Service, listeners: Listeners) -> None:
        self.service, self._listeners = service, listeners
        self._step: greenlet | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._step or self.service.jobs)  # A greenlet is true until it has returned.

    def resume(self) -> bool:
        """Run until the step pauses or ends. Return false if it could do nothing."""
        if not self._step:
            self._step = greenlet(self.service.step)
            self._step.gr_context = context = copy_context()
            context.run(cooperative.on_pause.set, getcurrent().switch)
            return bool(self._step.switch(self._listeners) or self._step)
        self._step.switch()
        return True


class Worker:
    """Any thread may call its methods, except `run`."""

    def __init__(self, services: Iterable[Service], ranks: Ranks) -> None:
        self._listeners, self._keys, self._ranks = Listeners(), count(), ranks
        self._services = list(services)
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()

    @property
    def unfinished(self) -> int:
        return sum(len(service.jobs) for service in self._services)

    def submit(self, service: Service, job: Any, listener: Listener) -> int:
        """Queue a job. Return a key, which must be given to `close` in the end."""
        key = next(self._keys)
        self._listeners[key] = listener
        self._inbox.put(_Add(key, self._services.index(service), job))
        return key

    def close(self, key: int, is_finished: bool = False) -> None:
        """Cancel the job if it is unfinished. A caller that knows it `is_finished` saves waking the worker."""
        if self._listeners.pop(key, None) and not is_finished:
            self._inbox.put(_Cancel(key))

    def stop_choice(self, key: int, choice: int) -> None:
        self._inbox.put(_Cancel(key, choice))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        try:
            with self._ranks.call(), torch.no_grad():
                self._loop()
        except Exception as error:
            for key in list(self._listeners):
                self._listeners.tell(key, error)
            raise

    def _loop(self) -> None:
        """Always run the service that has had the least time. The ranks all go by the first one's clock."""
        tasks = [_Task(service, self._listeners) for service in self._services]
        seconds, busy = [0.0] * len(tasks), False
        while True:
            messages, seconds = self._ranks.share((self._messages(wait=not busy and not self._ranks.rank), seconds))
            if None in messages:
                return
            for message in filter(None, messages):
                self._apply(message)
            ready = sorted((index for index, task in enumerate(tasks) if task.has_work), key=seconds.__getitem__)
            busy = False
            for index in ready:
                seconds = [max(used, seconds[index]) for used in seconds]  # An idle service saves up no time.
                start = time.perf_counter()
                busy = tasks[index].resume()
                seconds[index] += time.perf_counter() - start
                if busy:
                    break

    def _apply(self, message: _Add | _Cancel) -> None:
        if isinstance(message, _Cancel):
            for service in self._services:
                if message.key in service.jobs:
                    service.cancel(message.key, message.choice)
            return
        try:
            self._services[message.service].add(message.key, message.job)
        except Exception as error:
            self._listeners.tell(message.key, error)

    def _messages(self, wait: bool) -> list[_Message]:
        messages = []
        try:
            if wait:
                messages.append(self._inbox.get(timeout=min(_IDLE_SECONDS, self._ranks.timeout.total_seconds() / 4)))
            while not self._inbox.empty():
                messages.append(self._inbox.get())
        except queue.Empty:
            pass
        return messages
