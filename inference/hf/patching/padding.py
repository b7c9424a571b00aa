"""Under `skip_padding="auto"`, a base model computes its padded positions unless its caller says that none is read.
The same holds for its pooler."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ...engine.runner import Runner

unread_padding: ContextVar[Runner | None] = ContextVar("unread_padding", default=None)
unread_pooler: ContextVar[Runner | None] = ContextVar("unread_pooler", default=None)


def call_skipping_padding(
    runner: Runner | None, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call `function`, during which the model of `runner`, and no other, may skip its padding."""
    token = unread_padding.set(runner)
    try:
        return function(*args, **kwargs)
    finally:
        unread_padding.reset(token)


def call_skipping_pooler(runner: Runner | None, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, during which the model of `runner`, and no other, returns no `pooler_output`."""
    token = unread_pooler.set(runner)
    try:
        return function(*args)
    finally:
        unread_pooler.reset(token)
