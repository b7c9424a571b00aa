"""Each engine runs in a process of its own, so that its threads and libraries do not disturb another's."""

import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from inference.bench import timer

from .records import Setup

TIMEOUT_SECONDS = 1200
TURN_SECONDS = 0.2
"""A call is repeated for at least this long in each round."""


class WorkerError(Exception):
    """An engine raised, died or took too long."""


class Worker:
    """Starts a worker process, and calls the methods of its `Host`."""

    def __init__(self, python: str, environ: dict[str, str], log: IO[bytes]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [python, "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, env=environ, stdout=log, stderr=log, pass_fds=[theirs.fileno()], start_new_session=True
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def request(self, name: str, *arguments: Any) -> Any:
        try:
            self._connection.send((name, arguments))
            if not self._connection.poll(TIMEOUT_SECONDS):
                raise TimeoutError(f"no answer in {TIMEOUT_SECONDS} s")
            result, error = self._connection.recv()
        except (EOFError, OSError) as cause:
            self.close()
            raise WorkerError(f"The worker ended with status {self._process.returncode}: {cause!r}") from cause
        if error:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        """End the process, with the servers and compilers that it started."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Host:
    """Holds the loaded models of a worker process."""

    def __init__(self) -> None:
        self._adapters: dict[str, Any] = {}

    def export(self, setup: Setup, target: Path) -> None:
        _adapter_class(setup).export(setup, target)

    def load(self, setup: Setup) -> str:
        """Load the model unless it is loaded, and return the engine's name and version."""
        if repr(setup) not in self._adapters:
            self._adapters[repr(setup)] = _adapter_class(setup)(setup)
        return self._adapters[repr(setup)].version

    def keep_only(self, setups: Collection[Setup]) -> None:
        for key in set(self._adapters) - set(map(repr, setups)):
            self._adapters.pop(key).close()
        gc.collect()

    def call(self, *request: Any) -> Any:
        return self._bind(*request)()

    def time(self, *request: Any) -> float:
        return timer.median_seconds(self._bind(*request), TURN_SECONDS)

    def _bind(self, setup: Setup, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Callable:
        return partial(getattr(self._adapters[repr(setup)], method), *arguments, **options)


def _adapter_class(setup: Setup) -> Any:
    module, name = setup.adapter.split(".")
    return getattr(import_module(f"benchmarks.adapters.{module}"), name)


def _serve(connection: Connection) -> None:
    host = Host()
    with suppress(EOFError):
        while True:
            name, arguments = connection.recv()
            try:
                connection.send((getattr(host, name)(*arguments), None))
            except Exception:
                connection.send((None, traceback.format_exc()))
    host.keep_only([])


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
