"""Reads a conversation in OpenAI's shape, as clients send it, into the one form that the chat code works on."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MAX_CALLS = 128
"""In one message. Gemma 4's template compares each of its results with each of its calls."""

Message = dict[str, Any]
"""A `role` and a `content`: a string, None, or a list of `{"type": "text", "text": ...}` and
`{"type": "image", "image": a PIL image}`. It may have a `name`, an answer `tool_calls` and `reasoning_content`, and a
tool's result a `tool_call_id`."""

Tool = dict[str, Any]
"""`{"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON schema}}`."""


class Conversation(NamedTuple):
    """All that a template is given. A call's arguments are a dict, and its result follows it and names it."""

    messages: list[Message]
    tools: list[Tool]
    variables: dict[str, Any]

    @classmethod
    def read(
        cls, messages: Sequence[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any] | None
    ) -> "Conversation":
        read: list[Message] = []
        for message in map(_read_message, messages):
            if message["role"] != "tool":
                read.append(message)
            elif read and "tool_calls" in read[-1]:
                read[-1].setdefault("results", []).append(message)
            else:
                raise ValueError("A tool's result must follow the assistant's message that has its call")
        functions = [{"type": "function", "function": _without_nulls(tool["function"])} for tool in tools or ()]
        return cls([turn for message in read for turn in _with_results(message)], functions, dict(variables or {}))

    @property
    def images(self) -> list[Any]:
        return [image for message in self.messages for image in images_of(message)]


def as_parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(*contents: Any) -> Any:
    """Concatenate strings and lists of parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    return [part for content in contents for part in as_parts(content)]


def images_of(message: Message) -> list[Any]:
    return [part["image"] for part in as_parts(message["content"]) if part["type"] == "image"]


def with_images(message: Message, images: Sequence[Any]) -> Message:
    """Put images before a message's text."""
    parts = [{"type": "image", "image": image} for image in images]
    return message | {"content": parts + as_parts(message["content"])} if parts else message


def _read_message(message: Message) -> Message:
    message = _without_nulls(message)
    content = message.get("content") or ""
    message["content"] = content if isinstance(content, str) else [_read_part(part) for part in content]
    if message["role"] == "developer":
        message["role"] = "system"
    if reasoning := message.pop("reasoning_content", None):
        message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        if len(calls) > MAX_CALLS:
            raise ValueError(f"A message has {len(calls):,} tool calls, and the limit is {MAX_CALLS}")
        message["tool_calls"] = [_read_call(call, f"call{index:05}") for index, call in enumerate(calls)]
    return message


def _read_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] == "image" and hasattr(part.get("image"), "size"):  # A processor would fetch a path or a URL.
        return {"type": "image", "image": part["image"]}
    raise ValueError(f"A part of type {part['type']!r} is neither text nor a PIL image")


def _read_call(call: dict[str, Any], default_id: str) -> dict[str, Any]:
    """Templates need the arguments as a dict. Text that is no JSON object, as in a call cut short, becomes a value."""
    arguments = given = call["function"].get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        arguments = {"invalid_arguments": given}
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id") or default_id, "type": "function", "function": function}


def _with_results(message: Message) -> list[Message]:
    """Return the message, then its results in the order of its calls, which is all that most templates go by."""
    results, calls = message.pop("results", []), message.get("tool_calls", [])
    unanswered: dict[str, list[int]] = {}
    for index, call in reversed(list(enumerate(calls))):
        unanswered.setdefault(call["id"], []).append(index)
    answers = {}
    for position, result in enumerate(results):
        call_id = result.get("tool_call_id") or calls[min(position, len(calls) - 1)]["id"]
        if not unanswered.get(call_id):
            raise ValueError(f"The tool_call_id {call_id!r} is not that of an unanswered call in the message before")
        index = unanswered[call_id].pop()
        answers[index] = result | {"tool_call_id": call_id, "name": calls[index]["function"]["name"]}
    return [message, *(answers[index] for index in sorted(answers))]


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
