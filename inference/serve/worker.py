"""The thread that runs the model. Under a launcher, the first rank tells the others of every job."""

import queue
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch

from ..distributed.ranks import Ranks

_IDLE_SECONDS = 1.0  # The other ranks must hear from the first within their time limit.
_STOP = -1
Listener = Callable[[Any], None]


class Listeners(dict[int, Listener]):
    """Who waits for each job, by its key. Only the first rank has any."""

    def __init__(self, listeners: Mapping[int, Listener] | None = None) -> None:
        super().__init__(listeners or {})
        self.stopped_choices: dict[int, set[int]] = {}

    def tell(self, key: int, event: Any) -> None:
        if listener := self.get(key):
            listener(event)

    def wants(self, key: int, choice: int) -> bool:
        """Tell whether anyone still waits for this choice. It is known here before the worker has read its inbox."""
        return key in self and choice not in self.stopped_choices.get(key, ())


class Service(Protocol):
    """Works on jobs of one kind. It tells a job's listener of each result, or of an exception that ends the job."""

    jobs: dict[int, Any]
    """The unfinished jobs, by key."""

    def add(self, key: int, job: Any) -> None: ...

    def cancel(self, key: int, choice: int | None = None) -> None:
        """End a job, or one choice of a job that has several."""

    def step(self, listeners: Listeners, has_arrivals: Callable[[], bool]) -> bool:
        """Do a short piece of work. Return false if none could be done."""


class _Cancel(NamedTuple):
    choice: int | None = None


class Worker:
    """Any thread may call its methods, except `run`."""

    def __init__(self, services: dict[type, Service], ranks: Ranks) -> None:
        self._services, self._ranks = services, ranks
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._listeners, self._keys = Listeners(), count()

    @property
    def unfinished(self) -> int:
        return sum(len(service.jobs) for service in self._services.values())

    def submit(self, job: Any, listener: Listener) -> int:
        """Queue a job. Return a key, which must be given to `close` in the end."""
        key = next(self._keys)
        self._listeners[key] = listener
        self._inbox.put((key, job))
        return key

    def close(self, key: int) -> None:
        """Cancel the job if it is unfinished."""
        self._listeners.stopped_choices.pop(key, None)
        if self._listeners.pop(key, None):
            self._inbox.put((key, _Cancel()))

    def stop_choice(self, key: int, choice: int) -> None:
        self._listeners.stopped_choices.setdefault(key, set()).add(choice)
        self._inbox.put((key, _Cancel(choice)))

    def stop(self) -> None:
        self._inbox.put((_STOP, None))

    def run(self) -> None:
        try:
            with self._ranks.call(), torch.no_grad():
                self._loop()
        except Exception as error:
            for key in list(self._listeners):
                self._listeners.tell(key, error)
            raise

    def _loop(self) -> None:
        busy = False
        while True:
            for key, job in self._ranks.share(self._messages(wait=not busy and not self._ranks.rank)):
                if key == _STOP:
                    return
                for kind, service in self._services.items():
                    if type(job) is kind:
                        service.add(key, job)
                    elif key in service.jobs:
                        service.cancel(key, job.choice)
            steps = [
                service.step(self._listeners, self._has_messages) for service in self._services.values() if service.jobs
            ]
            busy = any(steps)

    def _has_messages(self) -> bool:
        return not self._inbox.empty()

    def _messages(self, wait: bool) -> list[tuple[int, Any]]:
        messages = []
        try:
            if wait:
                messages.append(self._inbox.get(timeout=min(_IDLE_SECONDS, self._ranks.timeout.total_seconds() / 4)))
            while self._has_messages():
                messages.append(self._inbox.get())
        except queue.Empty:
            pass
        return messages
