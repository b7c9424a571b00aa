"""Drops the part of a long text that truncation would drop, so that it is never tokenized."""

from typing import Any

Text = str | tuple[str, str]
"""One text, or a pair that the model reads together."""
SPARE_TOKENS = 128
"""A cut inside a word changes that word's tokens, so this many more are kept. WordPiece gives a word at most 100."""
_USUAL_TOKEN_CHARACTERS = 6  # Most prose has fewer, so the first cut that is tried usually keeps enough.


class Clipper:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._first_size = (max_tokens + SPARE_TOKENS) * _USUAL_TOKEN_CHARACTERS
        self.max_characters = 2 * max(
            (max_tokens + SPARE_TOKENS) * max(map(len, tokenizer.get_vocab())), self._first_size
        )
        """No more of a text is read. Only one that the tokenizer mostly drops can need more."""

    def keep(self, items: Any, size: int) -> Any:
        """Return as many characters or tokens, from the end that the tokenizer keeps."""
        return items[max(len(items) - size, 0) :] if self._tokenizer.truncation_side == "left" else items[:size]

    def clip(self, text: Text) -> Text | None:
        """Return the text, or a part of it that is still too long and is truncated to the same tokens. Return None if
        `max_characters` of it hold too few tokens for that."""
        parts, size = [text] if isinstance(text, str) else text, self._first_size
        while max(map(len, parts)) > size:
            kept = [self.keep(part, size) for part in parts]
            counts = [len(ids) for ids in self._tokenizer(kept, add_special_tokens=False, verbose=False)["input_ids"]]
            clipped = [at for at, part in enumerate(parts) if len(part) > size]
            # The longer of a pair gets the odd token, so a clipped text must stay the longer one.
            rivals = [] if size == self.max_characters else counts
            if all(
                counts[at] - SPARE_TOKENS >= max([self._max_tokens, *rivals[:at], *rivals[at + 1 :]]) for at in clipped
            ):
                return kept[0] if isinstance(text, str) else (kept[0], kept[1])
            if size == self.max_characters:
                return None
            size = min(2 * size, self.max_characters)
        return text
