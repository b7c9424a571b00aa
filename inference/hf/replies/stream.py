"""Turns the tokens of a reply into deltas as they come."""

from collections.abc import Callable
from typing import Literal

from ..detokenize import TextStream
from .deltas import DeltaWriter, ReplyDelta

Ending = Literal["stop", "cut"] | None
Parser = Callable[[str, Ending], None]
"""Takes the next text, and how the reply ends after it if it does, and writes what it finds to a `DeltaWriter`."""


class ReplyStream:
    """The reply of one choice. Stop strings are sought in all of it, and `decoded` and `sent` count all of it."""

    def __init__(self, text: TextStream, writer: DeltaWriter | None = None, parser: Parser | None = None) -> None:
        """Without a parser, all of the text is content."""
        self._text, self._writer, self._parser = text, writer or DeltaWriter(()), parser

    @property
    def decoded(self) -> int:
        return self._text.decoded

    @property
    def sent(self) -> int:
        return self._text.sent

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    @property
    def num_calls(self) -> int:
        return self._writer.num_calls

    def add(self, token: int | None, last: bool) -> ReplyDelta:
        """Take the next token, or None for the one that ends the turn, and return what is now certain."""
        text = self._text.add(token, last)
        if self._parser is None:
            return ReplyDelta(text)
        last = last or self._text.stopped
        self._parser(text, None if not last else "stop" if token is None else "cut")
        return self._writer.flush(last)
