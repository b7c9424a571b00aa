"""Reads a format that only the tokenizer's `response_template` describes, with transformers' parser."""

from typing import Any

from .calls import name_and_arguments
from .deltas import DeltaWriter
from .stream import Ending

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class TemplateParser:
    """From the first call that is malformed, cut off or names no tool, the rest of the reply is content."""

    def __init__(self, parser: Any, writer: DeltaWriter) -> None:
        self._parser, self._writer = parser, writer
        self._unread: list[str] = []
        """The text that has not become part of the reply, with the markers that the events leave out."""

    def __call__(self, text: str, ending: Ending) -> None:
        self._unread.append(text)
        if self._parser is not None:
            try:
                self._write(self._parser.feed(text), is_whole=True)
                if ending:
                    self._write(self._parser.finalize()[1], is_whole=ending == "stop")
            except Exception:  # Each of its content parsers fails in its own way.
                self._parser = None
        if self._parser is None:
            self._writer.content("".join(self._unread))
            self._unread.clear()

    def _write(self, events: list[dict[str, Any]], is_whole: bool) -> None:
        for event in events:
            match event:
                case {"type": "region_close", "field": "tool_calls", "value": value}:
                    if not is_whole:
                        raise ValueError("The call may be cut off")
                    calls = value if isinstance(value, list) else [value]
                    self._writer.calls([name_and_arguments(call.get("function", call)) for call in calls])
                    self._unread.clear()
                case {"type": "region_chunk", "field": field, "text": text} if field != "tool_calls":
                    (self._writer.reasoning if field in _REASONING_FIELDS else self._writer.content)(text)
                    self._unread = ["".join(self._unread).partition(text)[2]]
