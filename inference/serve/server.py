"""Runs the server until a signal, and then until its requests are done.

The model has the main thread, which loaded it and has the OpenMP workers. HTTP has another, on the first rank alone.
"""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from .app import make_app
from .served import Served

_LAST_WORDS_SECONDS = 5


class Server:
    def __init__(self, served: Served, listener: socket.socket, api_key: str | None, places: int) -> None:
        self._worker, self._listener = served.worker, listener
        config = uvicorn.Config(make_app(served, api_key, places), lifespan="off", ws="none", log_level="warning")
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        thread = threading.Thread(target=self._speak_http, name="http", daemon=True)
        thread.start()
        try:
            self._worker.run()
        finally:
            self._http.should_exit = True
            thread.join(_LAST_WORDS_SECONDS)
        if not self._http.started:
            raise RuntimeError("The HTTP server did not start")

    def stop(self, number: int = signal.SIGTERM, frame: Any = None) -> None:
        """Takes no more requests. A second Ctrl-C abandons those that are left."""
        if self._http.should_exit and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._http.should_exit = True

    def _speak_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._worker.stop()


@contextmanager
def on_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, each in before.items():
            signal.signal(number, each)
