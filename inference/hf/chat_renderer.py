"""Runs a chat template on a conversation, in the form that this template reads.

Given another form, templates often drop text without an error. So each is probed once with short conversations.
"""

import inspect
import re
from contextlib import suppress
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE

from . import chat_tools
from .chat_messages import Conversation, Message, Tool, as_parts, images_of, joined

_FIRST, _SECOND = "probe1", "probe2"
_QUESTION: Message = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A", "parameters": _PARAMETERS}}
_SET_BY_TRANSFORMERS = {"self", "messages", "conversations", "raise_exception", "strftime_now", *DEFAULT_NAMESPACE}


class Renderer:
    def __init__(self, tokenizer: Any, template: str | None) -> None:
        """`template` replaces the tokenizer's own."""
        self._tokenizer, self._template = tokenizer, template
        self.source: str = tokenizer.get_chat_template(template, tools=[_TOOL])
        self._reserved = _SET_BY_TRANSFORMERS | inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self._reserved |= {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
        self.samples = [tokenizer.get_chat_template(template), self.source]
        """The template's source and output, which shows the markers that it assembles, as in `'<|' + role + '|>'`."""

        self._needs_parts: set[str] = set()
        self._reads_parts: set[str] = set()
        self._reads_images: set[str] = set()
        self._roles = {role for role in ("user", "system", "assistant", "tool") if self._probe_content(role)}

        system, answer = ({"role": role, "content": "A"} for role in ("system", "assistant"))
        later = self._probe([system, _QUESTION, answer, system | {"content": _FIRST}, _QUESTION])
        self._takes_one_system = "system" in self._roles and _FIRST not in later

        self.renders_tools = "probe_tool" in self._probe([_QUESTION], [_TOOL])
        self._needs_all_fields = not self._probe([_QUESTION], [{"type": "function", "function": {"name": "a"}}])
        self._renders_calls = self.renders_tools and _FIRST in self._probe(_calls(_FIRST), [_TOOL])
        self._renders_parallel_calls = _SECOND in self._probe(_calls(_FIRST, _SECOND), [_TOOL])
        self._needs_short_ids = not self._probe(_calls(_FIRST, prefix="call_of_any_length"), [_TOOL])
        self._takes_content_with_reasoning = bool(self._probe(_calls(_FIRST, content="A", reasoning_content="B")))
        after_results = self._probe([{"role": "system", "content": _SECOND}, *_calls(_FIRST)])
        self._drops_system_after_results = "system" in self._roles and _SECOND not in after_results
        self._calls_are_python = self.renders_tools and chat_tools.PYTHON_CALLS_START in tokenizer.get_added_vocab()
        if not self._renders_calls:
            self.samples.append(self._probe(self._fit_calls(_calls(_FIRST))) + chat_tools.HERMES_TAGS)

    def render(self, conversation: Conversation) -> str:
        messages, tools, variables = conversation
        if reserved := self._reserved & variables.keys():
            raise ValueError(f"{min(reserved)!r} cannot be set as a variable of the chat template")
        for message in messages:
            if message["role"] not in self._reads_images and images_of(message):
                raise ValueError(f"The model's chat template takes no image in a message of role {message['role']!r}")
        messages = self._fit_calls(_with_one_system(messages) if self._takes_one_system else messages)
        if tools and not self.renders_tools:
            role = "system" if "system" in self._roles else "user"
            messages, tools = chat_tools.with_tools_as_text(messages, tools, role), []
        elif self._needs_all_fields:
            tools = [chat_tools.with_all_fields(tool) for tool in tools]
        return self._apply([self._fit_content(message) for message in messages], tools, variables)

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        if not self._renders_calls:
            messages = [chat_tools.with_calls_as_text(message, self._calls_are_python) for message in messages]
        else:
            if not self._renders_parallel_calls:
                messages = chat_tools.with_one_call_a_turn(messages)
            if self._needs_short_ids:
                messages = chat_tools.with_short_ids(messages)
            if self._drops_system_after_results:
                messages = chat_tools.with_system_in_last_question(messages)
            if not self._takes_content_with_reasoning:
                messages = [_with_content_as_reasoning(message) for message in messages]
        return messages if self.renders_tools and "tool" in self._roles else chat_tools.with_results_as_text(messages)

    def _fit_content(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if isinstance(content, str) or not (role in self._reads_parts or images_of(message)):
            text = _text(content)
            message = message | {"content": as_parts(text) if role in self._needs_parts else text}
        return message

    def _apply(self, messages: list[Message], tools: list[Tool], variables: dict[str, Any]) -> str:
        messages = [  # gpt-oss and LFM2 have another name for the reasoning.
            message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message
            for message in messages
        ]
        options = {"chat_template": self._template, "add_generation_prompt": True, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, tools=tools or None, **options, **variables)
        except Exception as error:  # A template is a program, and fails in any way on data that it did not expect.
            raise ValueError(f"The model's chat template refuses these messages: {error}") from None

    def _probe(self, messages: list[Message], tools: list[Tool] | None = None, as_is: Message | None = None) -> str:
        """Render the messages, each but `as_is` with its content fitted. Return "" if the template fails on them."""
        fitted = [message if message is as_is else self._fit_content(message) for message in messages]
        with suppress(ValueError):
            self.samples.append(self._apply(fitted, tools or [], {}))
            return self.samples[-1]
        return ""

    def _probe_content(self, role: str) -> bool:
        """Find which forms of content the template reads for this role. Tell whether it reads any."""

        def rendered(content: Any) -> str:
            message = {"role": role, "content": content}
            if role == "tool":
                *before, result = _calls("a")
                message = result | message
                text = self._probe([*before, message], [_TOOL], message)
            else:
                before = [_QUESTION] if role == "assistant" else []
                text = self._probe([*before, message, _QUESTION] if role != "user" else [message], None, message)
            return "" if re.search(rf"""['"]text['"]: ['"]{_FIRST}""", text) else text  # It printed the list.

        from_string, from_parts = rendered(_FIRST), rendered(as_parts(_FIRST) + as_parts(_SECOND))
        if _FIRST in from_parts:
            if _FIRST not in from_string:
                self._needs_parts.add(role)
            if _SECOND in from_parts:
                self._reads_parts.add(role)
            if rendered([*as_parts(_FIRST), {"type": "image"}]) not in ("", rendered(as_parts(_FIRST))):
                self._reads_images.add(role)
        return _FIRST in from_string + from_parts


def _calls(*arguments: str, prefix: str = "probe000", **fields: str) -> list[Message]:
    """Return a question, an answer with a call for each argument, and their results."""
    calls = [
        {"id": f"{prefix}{index}", "type": "function", "function": {"name": "f", "arguments": {"a": argument}}}
        for index, argument in enumerate(arguments)
    ]
    results = [{"role": "tool", "content": "A", "tool_call_id": call["id"], "name": "f"} for call in calls]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Join the system messages into the first message, where many templates alone look for one."""
    if not any(message["role"] == "system" for message in messages[1:]):
        return messages
    contents = [text for message in messages if message["role"] == "system" for text in ("\n\n", message["content"])]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": joined(*contents[1:])}, *others]


def _with_content_as_reasoning(message: Message) -> Message:
    """gpt-oss has one channel for all that comes before a call."""
    if "tool_calls" in message and "reasoning_content" in message and message["content"]:
        return message | {
            "content": "",
            "reasoning_content": f"{message['reasoning_content']}\n{_text(message['content'])}",
        }
    return message


def _text(content: Any) -> str:
    return "\n".join(part["text"] for part in as_parts(content))
