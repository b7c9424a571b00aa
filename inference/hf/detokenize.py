"""Turns generated tokens into text as they come, and decides where an answer ends, for the server and the commands."""

import codecs
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from .control_tokens import special_token_ids

_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def end_token_ids(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    """Return the tokens that end an answer. Many chat models name the end of a turn only in their tokenizer."""
    eos = generation_config.eos_token_id
    return frozenset({*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id} - {None})


def stop_strings(stops: str | Sequence[str] | None) -> list[str]:
    """Return a request's or a generation config's stop strings as a list, without empty ones."""
    return list(filter(None, [stops] if isinstance(stops, str) else stops or ()))


class Vocabulary:
    """The text and the bytes of a tokenizer's tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.special = special_token_ids(tokenizer)
        self.max_token_chars: int = max(map(len, tokenizer.get_vocab()))
        """The most characters that one token stands for, apart from what a tokenizer drops or does not know."""
        self.mid_text_context: list[int] = tokenizer.encode("a", add_special_tokens=False)
        """A context for a token in the middle of a text. SentencePiece drops the space of a text's first token."""
        self._bytes: dict[int, bytes] = {}

    def text_after(self, context: list[int], token: int) -> str:
        """Return the text that the token adds to the tokens of `context`."""
        return self._decode([*context, token])[len(self._decode(context)) :]

    def token_bytes(self, token: int) -> bytes:
        """Return the token's UTF-8 bytes in the middle of a text. They may be only part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def is_partial(self, token: int) -> bool:
        """Tell whether the token holds part of a character."""
        raw = self.token_bytes(token)
        return raw.decode(errors="ignore").encode() != raw

    def spell(self, token: int) -> str:
        """Return the token's text, or for part of a character its bytes in OpenAI's notation: `bytes:\\xe2\\x80`."""
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _find_bytes(self, token: int) -> bytes:
        text = self.text_after(self.mid_text_context, token)
        if text and "\ufffd" not in text:
            return text.encode()
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""
        if fallback := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        if text and all(symbol in _BYTE_OF_SYMBOL for symbol in piece):
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)
        if not text and len(piece) == 1 and 0x80 <= ord(piece) <= 0xFF:  # ByT5 decodes a lone byte to nothing.
            return piece.encode("latin-1")
        return text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)


class TextStream:
    """An incremental detokenizer. It gives whole characters, no special tokens, and nothing from a stop string on.

    As in transformers, stop strings are sought in the text with its special tokens. The work for a token does not grow
    with the length of the text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        symbols: Mapping[int, str] | None = None,
    ) -> None:
        """Start a stream whose text continues `prompt`. Without one it begins a new text, as a chat's answer does.
        A token in `symbols`, special or not, appears in the text as its symbol."""
        self._vocabulary, self._stops, self._symbols = vocabulary, stops, symbols or {}
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        last = next((token for token in reversed(prompt) if token not in vocabulary.special), None)
        self._context = [] if last is None else vocabulary.mid_text_context if vocabulary.is_partial(last) else [last]
        self._pending = ""
        """The end of the text, which may yet become a stop string."""
        self._shown: list[str] = []
        """What each pending character adds to the text: itself, a symbol, or in a special token nothing."""
        self.sent = 0
        """The number of characters that `add` has returned."""
        self.stopped = False

    @property
    def decoded(self) -> int:
        """The number of characters that are sent or pending."""
        return self.sent + sum(map(len, self._shown))

    def add(self, token: int | None, last: bool) -> str:
        """Take the next token, if there is one, and return the text that is now certain."""
        if token is not None and token in self._symbols:
            self._end_character()
            self._context = self._vocabulary.mid_text_context
            self._append_control(token, self._symbols[token])
        elif token in self._vocabulary.special:
            self._append_control(token, "")
        elif token is not None:
            self._append_text(self._decode(token))
        if last:
            self._end_character()

        if starts := [start for stop in self._stops if (start := self._pending.find(stop)) >= 0]:
            self.stopped, certain = True, min(starts)
        else:
            certain = len(self._pending) if last else self._possible_stop_start()
        text = "".join(self._shown[:certain])
        self._pending, self._shown = self._pending[certain:], self._shown[certain:]
        self.sent += len(text)
        return text

    def _decode(self, token: int) -> str:
        vocabulary = self._vocabulary
        if vocabulary.is_partial(token):
            self._context = vocabulary.mid_text_context
            return self._utf8.decode(vocabulary.token_bytes(token))
        text, self._context = vocabulary.text_after(self._context, token), [token]
        return self._utf8.decode(text.encode())

    def _end_character(self) -> None:
        self._append_text(self._utf8.decode(b"", final=True))

    def _append_text(self, text: str) -> None:
        self._pending += text
        self._shown += text

    def _append_control(self, token: int, symbol: str) -> None:
        if spelling := self._vocabulary.spell(token):
            self._pending += spelling
            self._shown += [*[""] * (len(spelling) - 1), symbol]

    def _possible_stop_start(self) -> int:
        pending = self._pending
        starts = (
            start for start in range(len(pending)) if any(stop.startswith(pending[start:]) for stop in self._stops)
        )
        return next(starts, len(pending))
