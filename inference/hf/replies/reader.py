"""Reads a text while it grows.

Parsers are generators, which yield when they need more text. So they read like parsers of a whole text, and look at
each character a fixed number of times.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from .markers import Markers

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]


class Reader:
    """Takes words as the model spells them, and gives out text in which control tokens are symbols."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._text, self._ended = "", False
        self._recorded: list[str] | None = None

    def feed(self, text: str, last: bool) -> None:
        self._text, self._ended = self._text + text, last

    def record(self) -> None:
        """Keep all that is read from here on."""
        self._recorded = []

    def recorded(self) -> str:
        """Return what was read since `record`, and keep no more."""
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def peek(self, *words: str) -> Reading[str]:
        """Return the word that comes next, or "" if none of these does."""
        pattern, marked = self.markers.search(words)
        while True:
            match = pattern.match(self._text)
            if match and match[0] in marked:
                return marked[match[0]]
            if self._ended or (self._text and not match):
                return ""
            yield

    def take(self, *words: str) -> Reading[str]:
        """Like `peek`, but pass the word."""
        word = yield from self.peek(*words)
        self._advance(len(self.markers.mark(word)))
        return word

    def expect(self, *words: str) -> Reading[str]:
        """Like `take`, but raise `ValueError` if none of the words comes next."""
        if not (word := (yield from self.take(*words))):
            raise ValueError(f"Expected one of {words}")
        return word

    def spaces(self) -> Reading[str]:
        """Pass whitespace, and return it."""
        spaces = []
        while True:
            spaces.append(self._advance(len(self._text) - len(self._text.lstrip())))
            if self._text or self._ended:
                return "".join(spaces)
            yield

    def until(self, sink: Sink, *words: str) -> Reading[str]:
        """Give `sink` the text before the first of the words, and return that word, or "" if the text ends first."""
        pattern, marked = self.markers.search(words)
        while True:
            match = pattern.search(self._text)
            if match and match[0] in marked:
                sink(self._advance(match.start()))
                return marked[match[0]]
            sink(self._advance(match.start() if match and not self._ended else len(self._text)))
            if self._ended:
                return ""
            yield

    def text_before(self, *words: str) -> Reading[str]:
        """Return the text before the first of the words, and pass that word. Raise `ValueError` if none comes."""
        pieces: list[str] = []
        yield from self.until(pieces.append, *words)
        yield from self.expect(*words)
        return "".join(pieces)

    def bracketed(self, sink: Sink, quotes: tuple[str, ...] = ('"',), end: str = "") -> Reading[bool]:
        """Give `sink` the object or list that comes next. Return false if the text ends first, or `end` comes outside
        of a string. A backslash escapes only in strings whose quote is one character."""
        if not (yield from self.peek("{", "[")):
            return False
        depth, words = 0, (*"{[]}", *quotes, *filter(None, [end]))
        while (word := (yield from self.until(sink, *words))) not in ("", end):
            sink(self._advance(len(self.markers.mark(word))))
            if word in quotes:
                yield from self._string(sink, word)
            elif not (depth := depth + (1 if word in "{[" else -1)):
                return True
        return False

    def _string(self, sink: Sink, quote: str) -> Reading[None]:
        words = (quote, "\\\\", "\\" + quote) if len(quote) == 1 else (quote,)
        while word := (yield from self.until(sink, *words)):
            sink(self._advance(len(self.markers.mark(word))))
            if word == quote:
                return

    def _advance(self, length: int) -> str:
        text, self._text = self._text[:length], self._text[length:]
        if self._recorded is not None:
            self._recorded.append(text)
        return text
