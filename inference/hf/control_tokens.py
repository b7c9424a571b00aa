"""Finds a tokenizer's control tokens in a text, and tokenizes a text in which only some of them count as such."""

import secrets
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models

_PUNCTUATION = string.punctuation + string.whitespace + "\uff5c"  # DeepSeek's tokens have a full-width bar.


class Match(NamedTuple):
    """A control token, and the characters of a text that spell it."""

    token: int
    start: int
    end: int


class ControlTokens:
    """The special tokens, and the `markers`: added tokens that a chat template uses though they are not special."""

    def __init__(self, tokenizer: Any, template_text: str) -> None:
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        special = special_token_ids(tokenizer) & self._added.keys()
        self.markers = frozenset(
            token
            for token, added in self._added.items()
            if token not in special and _looks_like_markup(added.content) and added.content in template_text
        )
        self.spellings = {token: self._added[token].content for token in special | self.markers}
        self._inner_texts = set(map(_without_punctuation, self.spellings.values())) - {""}

        self._backend = backend = getattr(tokenizer, "backend_tokenizer", None)
        self._normalizer = backend and backend.normalizer
        stripped = filter(None, (spelling.strip() for spelling in self.spellings.values()))
        edges = {edge for spelling in stripped for edge in (spelling[0], spelling[-1])}
        self._delimiters = {form for edge in edges for form in self._forms(edge)} - self._forms(" ")

        # The finder's model turns all the text between two added tokens into one unknown word.
        self._finder, self._found_ids = self._with_added_tokens(models.WordLevel({"": 0}, unk_token=""), {})
        if backend is not None:
            # The encoder knows the control tokens only by aliases that no text can guess. It shares the real model.
            secret = secrets.token_hex(16)
            self._aliases = {token: f"{secret}x{token}x" for token in self.spellings}
            self._encoder, self._encoded_ids = self._with_added_tokens(backend.model, self._aliases)
            if backend.pre_tokenizer is not None:
                self._encoder.pre_tokenizer = backend.pre_tokenizer

    def is_delimiter(self, character: str) -> bool:
        """Tell whether the character, as it is or once normalized, can begin or end a control token."""
        return not self._delimiters.isdisjoint(self._forms(character))

    def is_inner_text(self, text: str) -> bool:
        """Tell whether punctuation around the text can make it a control token, as it can `im_end` or `/think`."""
        return _without_punctuation(text) in self._inner_texts

    def find(self, text: str) -> list[Match]:
        """Return the control tokens that the tokenizer would match in the text."""
        (encoding,) = self._finder.encode_batch([text])  # Unlike `encode`, this releases the GIL.
        matches = []
        for found, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (token := self._found_ids.get(found, -1)) in self.spellings:
                if (span := text[start:end]).strip():  # A match includes the spaces that the token strips.
                    start, end = end - len(span.lstrip()), start + len(span.rstrip())
                matches.append(Match(token, start, end))
        return matches

    def encode(self, text: str, matches: Sequence[Match]) -> list[int]:
        """Tokenize the text so that its only control tokens are `matches`."""
        if self._backend is None:
            return list(self._encode_in_pieces(text, matches))
        # In one pass, since SentencePiece's leading space depends on where in the text a piece stands.
        pieces, position = [], 0
        for match in matches:
            pieces += [text[position : match.start], self._aliases[match.token]]
            position = match.end
        (encoding,) = self._encoder.encode_batch(["".join(pieces) + text[position:]])
        ids = []
        for token in encoding.ids:
            ids += [self._encoded_ids[token]] if token in self._encoded_ids else self._as_text(token)
        return ids

    def _encode_in_pieces(self, text: str, matches: Sequence[Match]) -> Iterator[int]:
        """Encode the text between two control tokens separately, as tokenizers written in Python do."""

        def plain(piece: str) -> list[int]:
            ids = self._tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True, verbose=False)
            return [part for token in ids for part in self._as_text(token)]

        position = 0
        for match in matches:
            added, before = self._added[match.token], text[position : match.start]
            yield from plain(before.rstrip() if added.lstrip else before)
            yield match.token
            position = len(text) - len(text[match.end :].lstrip()) if added.rstrip else match.end
        yield from plain(text[position:])

    def _as_text(self, token: int) -> list[int]:
        """Spell a control token out. SentencePiece vocabularies hold them as pieces that plain text can produce."""
        if token not in self.spellings or token == self._tokenizer.unk_token_id:
            return [token]
        ids = self._tokenizer.convert_tokens_to_ids(list(self.spellings[token]))
        if None in ids or token in ids:
            raise ValueError(f"A message holds {self.spellings[token]!r}, which the tokenizer cannot write as text")
        return ids

    def _with_added_tokens(self, model: models.Model, names: dict[int, str]) -> tuple[Tokenizer, dict[int, int]]:
        """Build a tokenizer with the real one's added tokens, renamed by `names`. Also map their ids to the real."""
        tokenizer = Tokenizer(model)
        if self._normalizer is not None:
            tokenizer.normalizer = self._normalizer
        renamed = {
            token: AddedToken(
                names.get(token, added.content),
                single_word=added.single_word,
                lstrip=added.lstrip,
                rstrip=added.rstrip,
                normalized=added.normalized,
            )
            for token, added in self._added.items()
        }
        tokenizer.add_tokens(list(renamed.values()))
        new_ids = {added.content: token for token, added in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {new_ids[added.content]: token for token, added in renamed.items()}

    def _forms(self, character: str) -> set[str]:
        """Return the characters that this one may become, in a template's filters or the tokenizer's normalizer."""
        normalized = "" if self._normalizer is None else self._normalizer.normalize_str(character)
        return set((character + normalized).casefold())


def special_token_ids(tokenizer: Any) -> frozenset[int]:
    """Return the ids that decoding skips. `all_special_ids` alone lacks those that have no named role."""
    added = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
    return frozenset([*tokenizer.all_special_ids, *added])


def _without_punctuation(text: str) -> str:
    return text.strip(_PUNCTUATION).casefold()


def _looks_like_markup(text: str) -> bool:
    """Tell a marker from the words and runs of whitespace that are also added to vocabularies, which a template holds
    as ordinary text."""
    return len(text.strip()) > 1 and not text.strip().isalnum()
