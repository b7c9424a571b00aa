"""Structured output: compiles a grammar with llguidance, and turns it into token masks and drafts for the engine."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import compress, count
from operator import ne
from typing import Any

import numpy as np

from ..engine.request import DraftToken, TokenMask
from ..ops.plan.sample_batch import Int32s

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_SCHEMA_OBJECTS, MAX_PROPERTIES, MAX_REFERENCE_DEPTH = 5000, 5000, 1500
_CACHED_GRAMMARS = 32
_MAX_ERROR_CHARACTERS = 300
# One line, spaced as `json.dumps` spaces it. With free whitespace, a model can write it until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarError(ValueError):
    """A schema or a grammar cannot be enforced."""


def response_schema(response_format: Any) -> dict[str, Any] | None:
    """Return the JSON schema of a `response_format`, or None for plain text. The format is a schema, a pydantic class,
    or OpenAI's dict with a `type` of "text", "json_object" or "json_schema"."""
    if hasattr(response_format, "model_json_schema"):
        return response_format.model_json_schema()
    if not isinstance(response_format, Mapping):
        raise TypeError(f"response_format must be a dict or a pydantic class, not {type(response_format).__name__}")
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return dict(schema)
        case {"type": "json_schema"} | {"json_schema": _} | {"schema": Mapping()}:
            raise GrammarError("response_format must be a schema, or have one in ['json_schema']['schema']")
    return dict(response_format)


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the body of a Lark rule that matches the JSON texts of this schema."""
    _check_size(schema)
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE}, ensure_ascii=False)}"


def _check_size(schema: Mapping[str, Any]) -> None:
    """llguidance follows references and lists an object's keys by recursion, and an overflow of the stack ends the
    process. A path enters each target once, so its length is at most the sum of the depths at which they are named."""
    depths: dict[tuple[int, str], int] = {}
    properties = 0
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    for number, (value, depth, scope) in enumerate(pending):
        if number >= MAX_SCHEMA_OBJECTS:
            raise GrammarError(f"The schema has more than {MAX_SCHEMA_OBJECTS:,} objects and arrays")
        if isinstance(value, Mapping):
            scope = number if "$id" in value else scope  # References are relative to it.
            if isinstance(target := value.get("$ref"), str):
                depths[scope, target] = max(depths.get((scope, target), 0), depth)
            names = [value.get(keyword) for keyword in ("properties", "required")]
            properties += len({str(name) for some in names if isinstance(some, Collection) for name in some})
            value = value.values()
        pending += [(item, depth + 1, scope) for item in value if isinstance(item, Mapping | list | tuple)]
    if properties > MAX_PROPERTIES:
        raise GrammarError(f"The schema has {properties:,} properties; the limit is {MAX_PROPERTIES:,}")
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise GrammarError(f"The schema's $refs could nest more than {MAX_REFERENCE_DEPTH:,} levels deep")


class GrammarCompiler:
    """Compiles grammars for one model, and keeps the recent ones. Any number of threads may share it."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, stop_token_ids: Collection[int]) -> None:
        try:
            import llguidance.hf
        except ImportError:
            raise GrammarError(
                'Structured output needs llguidance: pip install "fused-inference[structured]"'
            ) from None
        if not stop_token_ids:
            raise GrammarError("Structured output needs a token that ends the answer: set eos_token_id")
        size = max(vocabulary_size, len(tokenizer))
        try:
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, size, sorted(stop_token_ids))
        except ValueError as error:
            raise GrammarError(f"Structured output does not support this tokenizer: {error}") from None
        self.compile = lru_cache(_CACHED_GRAMMARS)(self._compile)
        """Return the `Grammar` for a text in llguidance's Lark syntax, or raise `GrammarError`."""

    def _compile(self, lark: str) -> "Grammar":
        from llguidance import LLMatcher, LLParserLimits

        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"The schemas have {len(lark):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}")
        grammar, limits = LLMatcher.grammar_from_lark(lark), LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now.
        _check(matcher)
        return Grammar(matcher, self._tokenizer)


class Grammar:
    def __init__(self, matcher: Any, tokenizer: Any) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer

    def new_mask(self, prompt_ids: object = None) -> "GrammarMask":
        """Return the `TokenMask` of one sequence. It is the same for any prompt."""
        return GrammarMask(self._matcher.deep_copy(), self._tokenizer)


class GrammarMask(TokenMask):
    """Allows the tokens that continue the grammar. After its end it allows the stop tokens, and no others."""

    def __init__(self, matcher: Any, tokenizer: Any) -> None:
        self._matcher, self._tokenizer, self._stop_token_ids = matcher, tokenizer, frozenset(tokenizer.eos_tokens)
        self._consumed: list[int] = []

    def fill(self, generated_ids: list[int], out: Int32s) -> None:
        goes_on = self._move_to(generated_ids) and not self._matcher.is_stopped()
        if only_allowed := self._forced_tokens()[:1] if goes_on else self._stop_token_ids:
            for token in only_allowed:
                out.view(np.uint32)[token // 32] |= np.uint32(1 << token % 32)
        else:
            out[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(out))
        _check(self._matcher)

    def correct_draft(self, generated_ids: list[int], draft: list[DraftToken]) -> list[DraftToken]:
        if not self._move_to(generated_ids):
            return []
        if forced := self._forced_tokens():
            return [DraftToken(token, 1.0) for token in forced]
        return draft and draft[: self._matcher.validate_tokens([token.token_id for token in draft])]

    def _forced_tokens(self) -> list[int]:
        """Return the tokens that must follow, such as those of a required key.

        llguidance asks the tokenizer for them. They break the grammar where the tokenizer normalizes the text or finds
        a control token in it, so that part is written a byte at a time."""
        if not (tokens := self._matcher.compute_ff_tokens()):
            return []
        num_valid = self._matcher.validate_tokens(tokens)
        return tokens[:num_valid] or self._tokenizer.tokenize_bytes(self._matcher.compute_ff_bytes()[:1])

    def _move_to(self, token_ids: list[int]) -> bool:
        """Roll the matcher back and forward until it stands after these tokens. Return false if they do not match."""
        consumed = self._consumed
        if token_ids[: len(consumed)] != consumed:
            common = next(compress(count(), map(ne, consumed, token_ids)), len(token_ids))
            self._matcher.rollback(len(consumed) - common)
            del consumed[common:]
        for token in token_ids[len(consumed) :]:
            if token in self._stop_token_ids or not self._matcher.try_consume_tokens([token]):
                return False
            consumed.append(token)
        return True


def _check(matcher: Any) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0][:_MAX_ERROR_CHARACTERS]
        raise GrammarError(f"The schema cannot be enforced: {cause}")
