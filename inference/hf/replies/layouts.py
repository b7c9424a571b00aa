"""How a whole reply is laid out: where its reasoning, its content and its calls stand."""

import re
from dataclasses import dataclass
from typing import Protocol

from .calls import CallSyntax, read_json_arguments
from .deltas import DeltaWriter
from .reader import Reader, Reading
from .request import ReplyRequest
from .rules import ANY_TEXT, SPACES, Rules, either, literal


class Layout(Protocol):
    """In each method, `prompt_end` is the last few tokens of the prompt, spelled out."""

    @property
    def stop_tokens(self) -> tuple[str, ...]: ...

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        """Return the strings that `read` looks for. If there are none, the reply is all content."""

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest, prompt_end: str) -> Reading[None]: ...

    def rule(self, rules: Rules, request: ReplyRequest, prompt_end: str) -> str: ...


@dataclass(frozen=True)
class Tagged:
    """A block of reasoning may come first. Then calls stand in the content, each after a marker."""

    reasoning: tuple[str, str] | None
    calls: CallSyntax

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        return self.calls.stop_tokens

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        return (*(self.reasoning or ()), *((self.calls.opening, *self.calls.markers) if with_calls else ()))

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest, prompt_end: str) -> Reading[None]:
        plain, calls = reader.markers.plain, self.calls
        if self.reasoning:
            opening, closing = self.reasoning
            writer.content((yield from reader.spaces()))
            if (yield from reader.take(opening)) or prompt_end.rstrip().endswith(opening):
                yield from reader.until(lambda text: writer.reasoning(plain(text)), closing)
                yield from reader.take(closing)

        def content(text: str) -> None:
            writer.content(plain(text))

        writer.content((yield from reader.spaces()))
        openings = (calls.opening,) if request.tools else ()
        is_call = bool(openings) and bool((yield from reader.peek(*openings, *["{"] * calls.may_omit_opening)))
        while is_call or (yield from reader.until(content, *openings if request.schema is None else ())):
            reader.record()
            yield from reader.take(calls.opening)
            if not (yield from _attempt(reader, writer, calls.read(reader, writer, request))):
                plain = reader.markers.spell  # The rest of the call is content too, with its markers.
            writer.content((yield from reader.spaces()))
            is_call = bool((yield from reader.peek(*openings)))

    def rule(self, rules: Rules, request: ReplyRequest, prompt_end: str) -> str:
        answer, end = self._answer(rules, request), prompt_end.rstrip()
        if not self.reasoning or end.endswith(self.reasoning[1]):
            return answer
        rest = f"{rules.text_then(self.reasoning[1])} {SPACES}"
        if end.endswith(self.reasoning[0]):
            return f"{rest} {answer}"
        return f"({rules.marked(self.reasoning[0])} {rest})? {answer}"

    def _answer(self, rules: Rules, request: ReplyRequest) -> str:
        syntax = self.calls
        if not request.tools:
            return rules.text_without(syntax.opening) if request.schema is None else rules.json(request.schema)
        call, repeats = rules.rule(syntax.rule(rules, request)), request.parallel and syntax.repeats
        opening = f"({rules.marked(syntax.opening)}){'?' * syntax.may_omit_opening}"
        calls = f"({opening} {call} {SPACES})+" if repeats else f"{opening} {call}"
        if request.required:
            return calls
        if request.schema is not None:
            return either([calls, rules.json(request.schema)])
        if syntax.may_omit_opening:
            return rf"({SPACES} {calls} | /\s*[^\s{{](?s:.*)/)"
        before, after = rules.text_then(syntax.opening), rules.text_without(syntax.opening)
        return f"({before} {call}){'*' if repeats else '?'} {after}"


class Harmony:
    """gpt-oss's reply is a series of messages. The header of each names a channel, and for a call the function:
    `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>`. A call ends the turn."""

    stop_tokens = ("<|call|>", "<|return|>")

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        return "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest, prompt_end: str) -> Reading[None]:
        while (yield from self._message(reader, writer, request)):
            pass

    def _message(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[bool]:
        """Read a message, which may lack its header. Tell whether another may follow."""
        reader.record()
        pieces: list[str] = []
        if (yield from reader.peek("<|start|>", "<|channel|>", " to=", "to=")):
            yield from reader.until(pieces.append, "<|message|>")
            yield from reader.take("<|message|>")
        header = reader.markers.spell("".join(pieces))
        recipient = re.search(r"to=(?:functions\.)?([^\s<]*)", header)
        if recipient:
            yield from _attempt(reader, writer, read_json_arguments(reader, writer, request, recipient[1]))
        reader.recorded()
        write = writer.reasoning if "<|channel|>analysis" in header and not recipient else writer.content
        yield from reader.until(lambda text: write(reader.markers.plain(text)), "<|end|>")
        return bool((yield from reader.take("<|end|>")))

    def rule(self, rules: Rules, request: ReplyRequest, prompt_end: str) -> str:
        marked = rules.marked
        rest = f"{marked('<|message|>')} {rules.text_then('<|end|>')} {marked('<|start|>assistant')}"
        as_json = f'(" "? {marked("<|constrain|>")} "json" | " json")? {marked("<|message|>")}'
        answers = []
        for name, schema in request.enforced().items():
            recipient, channel = literal(f" to=functions.{name}"), marked("<|channel|>commentary")
            answers.append(f"({channel} {recipient} | {recipient} {channel}) {as_json} {rules.json(schema)}")
        if answers and not request.required and request.schema is None:
            answers = [f"({marked('<|channel|>commentary')} {rest})? {either(answers)}"]
        if not request.required and request.schema is None:
            answers.append(f"{marked('<|channel|>final<|message|>')} {ANY_TEXT}")
        elif not request.required and request.schema is not None:
            answers.append(f"{marked('<|channel|>final')} {as_json} {rules.json(request.schema)}")
        return f"({marked('<|channel|>analysis')} {rest})? {either(answers)}"


def _attempt(reader: Reader, writer: DeltaWriter, reading: Reading[None]) -> Reading[bool]:
    """Read a call. If that fails, what the reader has recorded becomes content."""
    try:
        yield from reading
    except (ValueError, RecursionError):
        writer.content(reader.markers.spell(reader.recorded()))
        return False
    reader.recorded()
    return True
