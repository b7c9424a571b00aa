"""Rewrites a conversation's tools, calls and results for templates that cannot render them as they are.

What a template lacks is written as text in the Hermes format, which most open models have seen.
"""

import json
import re
from typing import Any

from .chat_messages import Message, Tool, joined

HERMES_TAGS = "<tool_call></tool_call><tool_response></tool_response>"
PYTHON_CALLS_START, _PYTHON_CALLS_END = "<|tool_call_start|>", "<|tool_call_end|>"
_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>

To call a function, write its name and its arguments as JSON in this form:
<tool_call>
{{"name": <the function's name>, "arguments": <a JSON object>}}
</tool_call>
If you need no function, answer directly."""


def with_tools_as_text(messages: list[Message], tools: list[Tool], role: str) -> list[Message]:
    """Describe the tools in the first message if it has this role, and else in a new one before it."""
    text = _INSTRUCTIONS.format("\n".join(_json(tool["function"]) for tool in tools))
    if not messages or messages[0]["role"] != role:
        return [{"role": role, "content": text}, *messages]
    pieces = (messages[0]["content"], text) if role == "system" else (text, messages[0]["content"])
    return [messages[0] | {"content": joined(pieces[0], "\n\n", pieces[1])}, *messages[1:]]


def with_calls_as_text(message: Message, as_python: bool) -> Message:
    """Move the calls into the content. LFM2 expects them there as a Python list."""
    message = dict(message)
    if not (functions := [call["function"] for call in message.pop("tool_calls", ())]):
        return message
    if as_python:
        text = f"{PYTHON_CALLS_START}[{', '.join(map(_python_call, functions))}]{_PYTHON_CALLS_END}"
    else:
        text = "\n".join(f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions)
    return message | {"content": joined(message["content"], "\n", text) if message["content"] else text}


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """Make one user's turn of each run of results and the question after it, since many templates insist on turns."""
    turns: list[Message] = []
    pending: list[Any] = []
    for message in messages:
        if message["role"] == "tool":
            pending += ["\n", "<tool_response>\n", message["content"], "\n</tool_response>"]
        elif pending and message["role"] == "user":
            turns.append(message | {"content": joined(*pending[1:], "\n", message["content"])})
            pending = []
        else:
            turns += [{"role": "user", "content": joined(*pending[1:])}, message] if pending else [message]
            pending = []
    return [*turns, {"role": "user", "content": joined(*pending[1:])}] if pending else turns


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Turn parallel calls into a run of turns, each followed by its result."""
    turns: list[Message] = []
    waiting: list[dict[str, Any]] = []  # The calls that have no turn yet, the last first.
    for message in messages:
        answered = message.get("tool_call_id")
        while waiting and not (answered and turns[-1].get("tool_calls", [{}])[0].get("id") == answered):
            turns.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop()]})
        if calls := message.get("tool_calls"):
            message, waiting = message | {"tool_calls": calls[:1]}, calls[:0:-1]
        turns.append(message)
    return turns + [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(waiting)]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Give calls and results the ids of nine letters and digits that Mistral's templates insist on."""
    ids: dict[str, str] = {}

    def short(call_id: str) -> str:
        return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else ids.setdefault(call_id, f"id{len(ids):07}")

    def renamed(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
        return message | {"tool_call_id": short(message["tool_call_id"])} if message["role"] == "tool" else message

    return list(map(renamed, messages))


def with_system_in_last_question(messages: list[Message]) -> list[Message]:
    """Mistral's older templates put the system prompt there, but drop it if a result follows."""
    roles = [message["role"] for message in messages]
    if roles[:1] != ["system"] or roles[-1] != "tool" or "user" not in roles:
        return messages
    last = len(roles) - 1 - roles[::-1].index("user")
    question = messages[last] | {"content": joined(messages[0]["content"], "\n\n", messages[last]["content"])}
    return [*messages[1:last], question, *messages[last + 1 :]]


def with_all_fields(tool: Tool) -> Tool:
    """Fill in the fields that OpenAI's API lets a function omit."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def _python_call(function: dict[str, Any]) -> str:
    values = {name: _json(value) if isinstance(value, str) else value for name, value in function["arguments"].items()}
    return f"{function['name']}({', '.join(f'{name}={value}' for name, value in values.items())})"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
