"""From a choice's tokens to the pieces of text that can be sent: whole characters, and nothing of a stop string."""

from collections.abc import Sequence
from typing import Any

from ..cached import cached_property

_BROKEN = "\ufffd"
_CONTEXT = 8  # More tokens than a character has bytes.


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.special = frozenset(tokenizer.all_special_ids)
        self._letter = tokenizer.encode("a", add_special_tokens=False)

    @cached_property
    def longest(self) -> int:
        """No token stands for more characters, apart from what a tokenizer drops or does not know."""
        return max(map(len, self._tokenizer.get_vocab()))

    def decode(self, tokens: list[int], skip_special: bool = True) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    def spell(self, token: int) -> str:
        """As it reads inside a text: SentencePiece drops the first token's space."""
        return self.decode([*self._letter, token], False)[len(self.decode(self._letter, False)) :]

    def context(self, prompt: list[int]) -> list[int]:
        """A few last tokens that read as whole characters."""
        endings = (prompt[-count:] for count in range(1, _CONTEXT + 1))
        return next((each for each in endings if (text := self.decode(each)) and _BROKEN not in text), [])


class TextStream:
    """Each token is decoded after the ones before it, which can change how it reads, and is then dropped."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], prompt: list[int]) -> None:
        self._vocabulary, self._stops = vocabulary, stops
        self._read = vocabulary.context(prompt)
        self._unread: list[int] = []
        self._held = ""
        self.sent = 0
        """Characters."""
        self.stopped = False

    @property
    def decoded(self) -> int:
        return self.sent + len(self._held)

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain."""
        if token is not None and token not in self._vocabulary.special:
            self._unread.append(token)
        elif token is not None and any(stop in self._vocabulary.spell(token) for stop in self._stops):
            self.stopped = last = True
        decode = self._vocabulary.decode
        new = decode(self._read + self._unread)[len(decode(self._read)) :]
        if new and (last or not new.endswith(_BROKEN)):
            self._read, self._unread, self._held = self._unread, [], self._held + new
            text = self._held
        else:
            text = self._held + new.rstrip(_BROKEN)  # A stop string may end before the broken character.
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, text[: min(starts)]
        certain = len(self._held) if last or self.stopped else self._doubtful_from()
        piece, self._held = self._held[:certain], self._held[certain:]
        self.sent += certain
        return piece

    def _doubtful_from(self) -> int:
        held = self._held
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return next(starts, len(held))
