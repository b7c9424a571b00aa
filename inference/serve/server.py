"""Runs the server until a signal, and then until its requests are done or the shutdown timeout passes.

The models run on the main thread, which loaded them and owns the OpenMP workers. HTTP runs on another thread, on the
first rank only.
"""

import gc
import math
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import uvicorn

from .app import make_app
from .connection import protocol_with_deadlines
from .models import Models

_SHUTDOWN_GRACE_SECONDS = 5  # If the model fails, the HTTP thread has this long to tell the clients.
_GIL_SWITCH_SECONDS = 0.0005


class Server:
    def __init__(
        self,
        models: Models,
        listener: socket.socket,
        api_key: str | None,
        capacity: int,
        shutdown_timeout: float,
        cors_origins: Sequence[str] = (),
    ) -> None:
        self._worker, self._listener = models.worker, listener
        app, protocol = make_app(models, api_key, capacity, cors_origins), protocol_with_deadlines(shutdown_timeout)
        # A connection that is accepted as the shutdown begins misses the protocol's deadline, and meets this one.
        last_deadline = math.ceil(shutdown_timeout) + 1
        config = uvicorn.Config(
            app, http=protocol, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=last_deadline
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        thread = threading.Thread(target=self._run_http, name="http", daemon=True)
        thread.start()
        try:
            self._worker.run()
        finally:
            self._http.should_exit = True
            thread.join(_SHUTDOWN_GRACE_SECONDS)
        if not self._http.started:
            raise RuntimeError("The HTTP server did not start")

    def stop(self, signum: int = signal.SIGTERM, frame: Any = None) -> None:
        """Stop accepting requests. A second Ctrl-C abandons the unfinished ones."""
        if self._http.should_exit and signum == signal.SIGINT:
            raise KeyboardInterrupt
        self._http.should_exit = True

    def _run_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._worker.stop()


@contextmanager
def short_gil_pauses() -> Iterator[None]:
    """Tune the interpreter so that no thread waits long for the GIL. Enter this once the model is loaded.

    The model's thread must win the GIL back after every torch call, which beside a busy thread takes a whole switch
    interval. A full garbage collection holds the GIL while it visits every object of torch and transformers.
    """
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)


@contextmanager
def on_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous_handlers = {signum: signal.signal(signum, handler) for signum in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for signum, previous in previous_handlers.items():
            signal.signal(signum, previous)
