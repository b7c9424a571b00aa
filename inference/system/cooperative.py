"""Lets long work give way to other work on the same thread, which a server with several models needs."""

from collections.abc import Callable
from contextvars import ContextVar

on_pause: ContextVar[Callable[[], object] | None] = ContextVar("on_pause", default=None)


def pause() -> None:
    """Let other models run for a while. Outside a server it does nothing. Every rank must call it at the same point."""
    if (switch := on_pause.get()) is not None:
        switch()
