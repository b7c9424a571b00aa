"""Writes a grammar in llguidance's Lark syntax."""

import json
from collections.abc import Callable, Iterable

from ..grammar import json_rule
from .markers import Markers
from .schemas import Schema

ANY_TEXT = "/(?s:.*)/"
SPACES = r"/[ \n]{1,4}/?"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else '""'


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def separated(item: str, separator: str, least: int = 1, most: int | None = None) -> str:
    """Return an expression for `least` to `most` items, with a separator between them."""
    if most == 0:
        return '""'
    more = f"({literal(separator)} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    return f"({item} {'' if most == 1 else more}){'' if least else '?'}"


class Rules:
    """Collects rules. Each method returns an expression for use in another rule.

    The lexer is greedy and never goes back. So a free text and the string that ends it have to be one terminal.
    """

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._names: dict[object, str] = {}
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, key: object, body: Callable[[], str], prefix: str = "rule") -> str:
        """Return the name of the rule for `key`, and write it if it is new. Its body may refer to it."""
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body()}")
        return self._names[key]

    def rule(self, body: str) -> str:
        return self.define(body, lambda: body)

    def terminal(self, body: str) -> str:
        return self.define((body,), lambda: body, "TERMINAL")

    def json(self, schema: Schema) -> str:
        return self.rule(json_rule(schema))

    def marked(self, text: str) -> str:
        """Match a text of the format's own, whose control tokens are tokens."""
        tokens = self._markers.tokens
        return " ".join(
            f"<[{tokens[part]}]>" if part in tokens else literal(part) for part in self._markers.split(text)
        )

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        """Match the texts of the terminal `text` that do not hold the marker."""
        if marker in self._markers.tokens:
            return self.terminal(text)
        return self.terminal(f"({text}) & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})")

    def text_then(self, marker: str, text: str = ANY_TEXT) -> str:
        """Match such a text, and then the marker."""
        both = f"{self.text_without(marker, text)} {self.marked(marker)}"
        return both if marker in self._markers.tokens else self.terminal(both)
