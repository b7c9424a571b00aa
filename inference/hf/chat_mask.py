"""Masks a conversation's text so that it cannot spell a control token, whatever a template does with it."""

import re
from collections.abc import Callable, Collection
from typing import Any

from .chat_messages import Conversation, Message
from .control_tokens import ControlTokens

# Rare ideographs. They have no case, and `repr`, which templates apply to lists, does not escape them.
_MASKS = range(0x20000, 0x2A6D7)
Change = Callable[[str], str]


class Mask:
    """Swaps the characters that begin or end a control token for unused ones, one for one."""

    def __init__(self, control: ControlTokens, conversation: Conversation, rendered: str) -> None:
        self._conversation = conversation
        texts: set[str] = set()
        fields: set[str] = set()
        _map(conversation, _collector(texts), _collector(texts), _collector(fields))
        characters = set().union(*texts, *fields)
        # A field may also be the middle of a token, as in `'<|' + name + '|>'` or `'<' + key + '>'`.
        self._inner = set(filter(control.is_inner_text, fields))
        delimiters = set(filter(control.is_delimiter, characters))
        used = characters.union(rendered)
        masked = delimiters.union(*self._inner)
        self._all = dict(zip(map(ord, masked), (point for point in _MASKS if chr(point) not in used), strict=False))
        if len(self._all) < len(masked):
            raise ValueError("The messages have too many different characters")
        self._delimiters = {point: mask for point, mask in self._all.items() if chr(point) in delimiters}
        self.is_needed = bool(self._all)

    def apply(self, keep: Collection[str] = (), keep_in_answers: Collection[str] = ()) -> Conversation:
        """Return a masked copy. The strings in `keep_in_answers` stay as they are in the assistant's content, and
        those in `keep` in any other."""

        def all_but(strings: Collection[str]) -> Change:
            kept = re.compile(f"({'|'.join(map(re.escape, sorted(strings))) or '(?!)'})")

            def mask(text: str) -> str:
                pieces = kept.split(text)
                pieces[::2] = [piece.translate(self._delimiters) for piece in pieces[::2]]
                return "".join(pieces)

            return mask

        def mask_field(text: str) -> str:
            return text.translate(self._all if text in self._inner else self._delimiters)

        return _map(self._conversation, all_but(keep), all_but(keep_in_answers), mask_field)

    def remove(self, text: str) -> str:
        return text.translate({mask: point for point, mask in self._all.items()})


def _collector(strings: set[str]) -> Change:
    def collect(text: str) -> str:
        strings.add(text)
        return text

    return collect


def _map(conversation: Conversation, content: Change, answer: Change, field: Change) -> Conversation:
    """Change every string that the caller chose. The names and values that give a message its structure stay."""

    def data(value: Any) -> Any:
        if isinstance(value, dict):
            return {data(key): data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [data(item) for item in value]
        return field(value) if isinstance(value, str) else value

    def function(holder: dict[str, Any]) -> dict[str, Any]:
        fields = holder["function"].items()
        known = "name", "description", "parameters", "arguments"
        changed = {"function": {key if key in known else field(key): data(value) for key, value in fields}}
        return holder | changed | ({"id": field(holder["id"])} if "id" in holder else {})

    def message_field(message: Message, key: str) -> Any:
        value, change = message[key], answer if message["role"] == "assistant" else content
        if key == "content" and not isinstance(value, str):
            return [part | {"text": change(part["text"])} if "text" in part else part for part in value]
        if key == "tool_calls":
            return [function(call) for call in value]
        if key == "role" and value.isalpha():
            return value
        return change(value) if key == "content" else data(value)

    return Conversation(
        [{key: message_field(message, key) for key in message} for message in conversation.messages],
        [function(tool) for tool in conversation.tools],
        {name: data(value) for name, value in conversation.variables.items()},
    )
