"""Tells a format's control tokens from ordinary text that spells them."""

import re
from collections.abc import Iterable
from typing import Any

from ..control_tokens import special_token_ids

_FIRST_SYMBOL = 0xD800  # Decoded text holds no surrogates.


class Markers:
    """The strings that structure a reply. The parsers see each control token among them as one character, its symbol.
    A marker that is no control token of this tokenizer is matched as text."""

    def __init__(self, tokenizer: Any, markers: Iterable[str]) -> None:
        special, joined = special_token_ids(tokenizer), "\0".join(markers)
        # llguidance also takes every added token in angle brackets for a control token.
        self.tokens: dict[str, int] = {
            added.content: token
            for token, added in tokenizer.added_tokens_decoder.items()
            if (token in special or added.content[0] + added.content[-1] == "<>") and added.content in joined
        }
        self.symbols = {token: chr(_FIRST_SYMBOL + at) for at, token in enumerate(self.tokens.values())}
        self._spelled = {ord(self.symbols[token]): text for text, token in self.tokens.items()}
        self._plain = self._spelled | {ord(self.symbols[token]): "" for token in special & self.symbols.keys()}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self.tokens)) or '(?!)'})")
        self._searches: dict[tuple[str, ...], tuple[re.Pattern[str], dict[str, str]]] = {}

    def split(self, text: str) -> list[str]:
        """Return the text's control tokens and the strings between them."""
        return list(filter(None, self._splitter.split(text)))

    def mark(self, text: str) -> str:
        """Replace control tokens with their symbols."""
        return "".join(self.symbols[self.tokens[part]] if part in self.tokens else part for part in self.split(text))

    def spell(self, text: str) -> str:
        """Replace symbols with their control tokens."""
        return text.translate(self._spelled)

    def plain(self, text: str) -> str:
        """Like `spell`, but drop the special tokens."""
        return text.translate(self._plain)

    def search(self, words: tuple[str, ...]) -> tuple[re.Pattern[str], dict[str, str]]:
        """Return a pattern for any of the words, or the start of one at the end of the text, and the word that each
        whole match stands for."""
        if words not in self._searches:
            marked = {self.mark(word): word for word in words}
            starts = [rf"{re.escape(word[:end])}\Z" for word in marked for end in range(1, len(word))]
            self._searches[words] = re.compile("|".join([*map(re.escape, marked), *starts]) or "(?!)"), marked
        return self._searches[words]
