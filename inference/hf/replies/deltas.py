"""The pieces of a reply, and OpenAI's shapes for them."""

import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]


class ToolCallDelta(NamedTuple):
    """The next piece of a call's arguments. Only a call's first piece has its id and name."""

    index: int  # type: ignore[assignment]
    id: str | None
    name: str | None
    arguments: str

    def as_openai(self) -> Json:
        if self.id is None:
            return {"index": self.index, "function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"index": self.index, "id": self.id, "type": "function", "function": function}


@dataclass(slots=True)
class ReplyDelta:
    """What a token adds to a reply. It is false if that is nothing."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)

    def as_openai(self) -> Json:
        """Return the `delta` of a chat completion chunk."""
        calls = [call.as_openai() for call in self.tool_calls]
        fields = {"reasoning_content": self.reasoning, "content": self.content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}


def join_deltas(deltas: Iterable[ReplyDelta]) -> Json:
    """Return the `message` of a chat completion. Its content is None if it has calls and no text."""
    content, reasoning = [], []
    calls: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        content.append(delta.content)
        reasoning.append(delta.reasoning)
        for piece in delta.tool_calls:
            calls.setdefault(piece.index, []).append(piece)
    message: Json = {"role": "assistant", "content": "".join(content) or (None if calls else "")}
    if any(reasoning):
        message["reasoning_content"] = "".join(reasoning)
    for pieces in calls.values():
        function = {"name": pieces[0].name, "arguments": "".join(piece.arguments for piece in pieces)}
        message.setdefault("tool_calls", []).append({"id": pieces[0].id, "type": "function", "function": function})
    return message


class DeltaWriter:
    """Collects what a parser finds. It leaves out the whitespace that only sets off the reasoning and the calls."""

    def __init__(self, tool_names: Collection[str], short_ids: bool = False) -> None:
        self._tool_names, self._short_ids = tool_names, short_ids
        self._delta = ReplyDelta()
        self._content, self._reasoning = _Trimmer(), _Trimmer()
        self._keeps_leading_space = True
        self.num_calls = 0

    def content(self, text: str) -> None:
        if self._keeps_leading_space and text.strip():
            self._delta.content += self._content.release()
            self._content.has_begun = True
        self._delta.content += self._content.add(text)

    def reasoning(self, text: str) -> None:
        self._keeps_leading_space = False
        self._delta.reasoning += self._reasoning.add(text)

    def calls(self, calls: Collection[tuple[str, str]]) -> None:
        """Add calls, each a name and the start of its arguments, or raise `ValueError` and add none."""
        if not calls or not all(isinstance(name, str) and name in self._tool_names for name, _ in calls):
            raise ValueError("The call names none of the tools")
        self._keeps_leading_space = False
        for name, arguments in calls:
            call_id = secrets.token_hex(5)[:9] if self._short_ids else f"call_{secrets.token_hex(12)}"
            self._delta.tool_calls.append(ToolCallDelta(self.num_calls, call_id, name, arguments))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        """Continue the arguments of the last call."""
        pieces = self._delta.tool_calls
        if pieces:  # Clients do not expect two pieces of one call in a chunk.
            pieces[-1] = pieces[-1]._replace(arguments=pieces[-1].arguments + text)
        elif text:
            pieces.append(ToolCallDelta(self.num_calls - 1, None, None, text))

    def flush(self, last: bool) -> ReplyDelta:
        """Return what has been added since the previous flush."""
        delta, self._delta = self._delta, ReplyDelta()
        if last and not self.num_calls and (self._content.has_begun or self._keeps_leading_space):
            delta.content += self._content.release()
        return delta


class _Trimmer:
    """Drops the whitespace before a text, and holds back that at its end until more text follows."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self.has_begun = False

    def add(self, text: str) -> str:
        trimmed = text.rstrip()
        certain = self.release() + trimmed if trimmed else ""
        self._held.append(text[len(trimmed) :])
        if certain and not self.has_begun:
            certain, self.has_begun = certain.lstrip(), True
        return certain

    def release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
