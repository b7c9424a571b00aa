"""Runs a multimodal model's stock forward only as far as its text model, to get what that would be given."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ...engine.runner import Runner

intercepted_runner: ContextVar[Runner | None] = ContextVar("intercepted_runner", default=None)


class Intercepted(BaseException):
    """Ends the stock forward. It is no `Exception`, so that a handler of errors on the way lets it pass."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


def intercept(runner: Runner, call: Callable[[], object]) -> dict[str, Any] | None:
    """Return the arguments with which `call` reaches the forward that `runner` runs, or None if it never does."""
    token = intercepted_runner.set(runner)
    try:
        call()
    except Intercepted as stop:
        return stop.arguments
    finally:
        intercepted_runner.reset(token)
    return None
