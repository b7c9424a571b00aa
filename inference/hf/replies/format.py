"""Finds the format of a model's replies from its chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from transformers.utils import get_json_schema

from ..chat_renderer import Renderer
from ..control_tokens import special_token_ids
from ..detokenize import TextStream, Vocabulary
from ..grammar import json_rule
from . import calls
from .deltas import DeltaWriter, Json, join_deltas
from .layouts import Harmony, Layout, Tagged
from .markers import Markers
from .reader import Reader
from .request import ReplyRequest, ToolChoice
from .rules import Rules
from .schemas import Schema
from .stream import Ending, ReplyStream
from .templated import TemplateParser

Tools = Sequence[Mapping[str, Any]]

_REASONING = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]
_CALLS: list[tuple[calls.CallSyntax, tuple[str, ...]]] = [
    (calls.Xml(), ("<tool_call>", "<function=", "<parameter=")),
    (calls.Hermes(), ("<tool_call>", r'"arguments\\?"')),
    (calls.Mistral(), (r"\[TOOL_CALLS\]", r"\[ARGS\]")),
    (calls.MistralList(), (r"\[TOOL_CALLS\]",)),
    (calls.Gemma(), (r"<\|tool_call>",)),
    (calls.Python(), (r"<\|tool_call_start\|>|List of tools: ",)),
    (calls.Llama(), (r"<\|start_header_id\|>", '"parameters": dictionary')),
]
"""Each syntax, and the patterns that a template which uses it has."""
_PROMPT_END_TOKENS = 32


class ReplyFormat:
    """How a model writes reasoning and tool calls. Any number of threads may share one.

    `schema`, `tools`, `tool_choice` and `parallel_tool_calls` are as in OpenAI's chat completions. Give `grammar` and
    `stream` the same ones: the stream passes on the calls that the grammar constrains before they are complete.
    """

    def __init__(self, tokenizer: Any, chat_template: str | None = None) -> None:
        self._tokenizer = tokenizer
        renderer = Renderer(tokenizer, chat_template) if chat_template or tokenizer.chat_template else None
        template = renderer.source if renderer else ""
        syntax: calls.CallSyntax | None = calls.PlainHermes()
        if renderer and renderer.renders_tools:
            syntax = next((found for found, signs in _CALLS if all(re.search(sign, template) for sign in signs)), None)
        reasoning = next((pair for pair in _REASONING if pair[0] in template or pair[1] in template), None)
        is_harmony = "<|channel|>analysis" in template and "<|call|>" in template
        self._layout: Layout = Harmony() if is_harmony else Tagged(reasoning, syntax or calls.Hermes())
        self._short_ids = syntax is not None and syntax.short_ids
        self._markers = {flag: Markers(tokenizer, self._layout.markers(flag)) for flag in (False, True)}
        self._knows_calls = is_harmony or syntax is not None
        self._uses_template = not self._knows_calls and bool(getattr(tokenizer, "response_template", None))
        special = special_token_ids(tokenizer) if self._uses_template else ()
        self._special_spellings = {token: tokenizer.convert_ids_to_tokens(token) for token in special}
        self.may_reason = bool(self._layout.markers(False)) or self._uses_template
        self.supports_tools = self._knows_calls or self._uses_template
        self.stop_token_ids = frozenset(Markers(tokenizer, self._layout.stop_tokens).tokens.values())
        """The tokens that end a turn, which a model's generation config may lack."""

    @staticmethod
    def of(tokenizer: Any) -> "ReplyFormat":
        """Return the format of the tokenizer's own template. The last few are kept."""
        return _cached_format(tokenizer, str(tokenizer.chat_template))

    def grammar(
        self,
        prompt_ids: Sequence[int],
        schema: Schema | None = None,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
    ) -> str | None:
        """Return the reply's grammar in llguidance's Lark syntax, or None if nothing constrains it. Raise `ValueError`
        for what cannot be enforced."""
        request = self._request(schema, tools, tool_choice, parallel_tool_calls)
        if schema is None and not (request.constrains_calls and self._knows_calls):
            return None
        if schema is not None and not self._layout.markers(bool(request.tools)):
            return f"start: {json_rule(schema)}"
        rules = Rules(self._markers[True])
        return rules.grammar(self._layout.rule(rules, request, self._prompt_end(prompt_ids)))

    def stream(
        self,
        vocabulary: Vocabulary,
        prompt_ids: Sequence[int],
        stops: Sequence[str] = (),
        schema: Schema | None = None,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
    ) -> ReplyStream:
        """Start to read one reply to this prompt."""
        request = self._request(schema, tools, tool_choice, parallel_tool_calls)
        writer, markers = DeltaWriter(request.tools, self._short_ids), self._markers[bool(request.tools)]
        if self._uses_template and schema is None:
            parser = self._tokenizer.get_response_parser(prefix=self._prompt_end(prompt_ids), tools=list(tools))
            text = TextStream(vocabulary, stops, symbols=self._special_spellings)
            return ReplyStream(text, writer, TemplateParser(parser, writer))
        if not self._layout.markers(bool(request.tools)):
            return ReplyStream(TextStream(vocabulary, stops))
        reader = Reader(markers)
        reading = self._layout.read(reader, writer, request, self._prompt_end(prompt_ids))

        def parse(text: str, ending: Ending) -> None:
            reader.feed(text, ending is not None)
            next(reading, None)

        return ReplyStream(TextStream(vocabulary, stops, symbols=markers.symbols), writer, parse)

    def _request(self, schema: Schema | None, tools: Tools, tool_choice: ToolChoice, parallel: bool) -> ReplyRequest:
        if tools and not self.supports_tools:
            raise ValueError("The model's chat template writes tool calls in a format that is not supported")
        request = ReplyRequest.of(schema, tools, tool_choice, parallel)
        if request.tools and request.constrains_calls and not self._knows_calls:
            raise ValueError(
                'Calls in this model\'s format cannot be constrained: use tool_choice "auto" or "none", without strict '
                "tools, a schema or parallel_tool_calls=False"
            )
        return request

    def _prompt_end(self, prompt_ids: Sequence[int]) -> str:
        ids = list(map(int, prompt_ids[-_PROMPT_END_TOKENS:]))
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def parse_reply(
    tokenizer: Any,
    prompt_ids: Sequence[int],
    generated_ids: Sequence[int],
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] = (),
) -> Json:
    """Return the assistant's message as OpenAI shapes it: `content`, and any `reasoning_content` and `tool_calls`.

    The ids are those of one sequence, in lists or tensors. `tools` are those that the prompt offered, as OpenAI's dicts
    or as functions.
    """
    if any(getattr(ids, "ndim", 1) != 1 for ids in (prompt_ids, generated_ids)):
        raise ValueError("parse_reply takes the ids of one sequence, not a batch: index it, as in ids[0]")
    reply_format, vocabulary = ReplyFormat.of(tokenizer), _cached_vocabulary(tokenizer)
    ends = reply_format.stop_token_ids | {tokenizer.eos_token_id}
    tokens = takewhile(lambda token: token not in ends, map(int, generated_ids))
    stream = reply_format.stream(vocabulary, prompt_ids, tools=list(map(_unconstrained, tools)))
    return join_deltas([*(stream.add(token, False) for token in tokens), stream.add(None, True)])


_cached_vocabulary = lru_cache(4)(Vocabulary)


@lru_cache(4)
def _cached_format(tokenizer: Any, chat_template: str) -> ReplyFormat:
    """The template is only a part of the cache's key, since a tokenizer can be given another."""
    return ReplyFormat(tokenizer)


def _unconstrained(tool: Any) -> Any:
    """No grammar may have held the reply to a strict tool, so its calls are checked like any others."""
    match tool:
        case {"function": {**function}}:
            return {**tool, "function": function | {"strict": False}}
    return get_json_schema(tool) if callable(tool) else tool
