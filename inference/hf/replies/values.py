"""Grammars for arguments in the notations that llguidance's JSON schemas do not cover.

An object has the properties that its schema lists, in their order. Only one that lists none has keys of any name.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from .rules import ANY_TEXT, Rules, either, literal, separated
from .schemas import Expander, Schema, argument_types, type_of

GEMMA_QUOTE = '<|"|>'
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
PYTHON_NAME = r"""[^\s=:,()\[\]{}'"]+"""
_DATE = (
    r"(?:[12]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:[12]\d(?:0[48]|[2468][048]|[13579][26])|2000)-02-29)"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}


class JsonValues:
    """Values as `json.dumps` writes them. The other notations nest these, or change a few of the methods."""

    separator = ", "

    def __init__(self, rules: Rules, parameters: Schema) -> None:
        self._rules, self._parameters, self._expander = rules, parameters, Expander(parameters)

    def arguments(self) -> str:
        """Match the members of the parameters' object."""
        return _one_of(map(self._members, self._alternatives(self._expander.root)))

    def value(self, schema: Schema | bool) -> str:
        return self._rules.define(
            (self, json.dumps(schema)), lambda: _one_of(map(self._typed, self._alternatives(schema)))
        )

    def _alternatives(self, schema: Schema | bool) -> list[Schema]:
        return list(self._expander.alternatives(schema))

    def _typed(self, schema: Schema) -> str:
        match schema.get("type"):
            case None:
                return self._constant(schema["const"])
            case "string":
                return self._string(schema)
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
        return self._rules.json(schema)

    def _constant(self, value: Any) -> str:
        return self._rules.json({"const": value})

    def _string(self, schema: Schema) -> str:
        return self._rules.json(schema)

    def _member(self, key: str | None, schema: Schema | bool) -> str:
        """Match a key and its value. A key of None is any key."""
        name = self._string({"type": "string"}) if key is None else self._constant(key)
        return f'{name} ": " {self.value(schema)}'

    def _order(self, keys: Iterable[str]) -> list[str]:
        return list(keys)

    def _items(self, schema: Schema) -> str:
        least, most = _bounds(schema, "Items")
        if prefix := schema.get("prefixItems"):
            if least > len(prefix) or (most is not None and most < len(prefix)):
                raise ValueError("'prefixItems' is supported only as the whole array")
            return f" {literal(self.separator)} ".join(map(self.value, prefix))
        return separated(self.value(schema.get("items", True)), self.separator, least, most)

    def _members(self, schema: Schema) -> str:
        if "type" not in schema:
            raise ValueError("'enum' and 'const' are not supported for the arguments as a whole")
        other, required = schema.get("additionalProperties", True), set(schema.get("required", ()))
        listed = {
            key: part for key, part in schema.get("properties", {}).items() if part is not False or key in required
        }
        listed |= dict.fromkeys(sorted(required - listed.keys()), other)
        if not listed and not schema.get("properties") and other is not False:
            return separated(self._rules.rule(self._member(None, other)), self.separator, least=0)
        # From the last key back: `first` matches the members from this key on, and `later` those after another member.
        first = later = '""'
        for key in reversed(self._order(listed)):
            member, is_required = self._rules.rule(self._member(key, listed[key])), key in required
            first = self._rules.rule(f"{member} {later}" + ("" if is_required else f" | {first}"))
            later = self._rules.rule(f"({literal(self.separator)} {member}){'' if is_required else '?'} {later}")
        return first


class GemmaValues(JsonValues):
    """`{count:2,name:<|"|>text without escapes<|"|>}`"""

    separator = ","

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(_raw_constant(value, GEMMA_QUOTE))
        if isinstance(value, list):
            return self._typed(
                {"type": "array", "prefixItems": [{"const": item} for item in value], "maxItems": len(value)}
            )
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            closed = {"properties": properties, "required": list(value), "additionalProperties": False}
            return self._typed({"type": "object", **closed})
        return super()._constant(value)

    def _string(self, schema: Schema) -> str:
        return self._quoted(_raw_string(schema))

    def _quoted(self, text: str) -> str:
        return f"{self._rules.marked(GEMMA_QUOTE)} {self._rules.text_then(GEMMA_QUOTE, text)}"

    def _member(self, key: str | None, schema: Schema | bool) -> str:
        if key is None:
            name = r"/[\w-]+( [\w-]+)*:/"
        else:
            name = literal(f"{key}:") if re.fullmatch(r"[\w$@.-]+( [\w-]+)*", key) else f'{self._constant(key)} ":"'
        return f"{name} {self.value(schema)}"

    def _order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=str.lower)  # So does the template.


class _Arguments(JsonValues):
    """A notation for the arguments themselves, in which lists and objects are JSON."""

    def __init__(self, rules: Rules, parameters: Schema) -> None:
        super().__init__(rules, parameters)
        self._nested = JsonValues(rules, parameters)


class PythonValues(_Arguments):
    """`count=2, name='text', sure=True`"""

    def _member(self, key: str | None, schema: Schema | bool) -> str:
        if key is not None and not re.fullmatch(PYTHON_NAME, key):
            raise ValueError(f"{key!r} cannot be the name of a keyword argument")
        name = r"/[\w-]+=/" if key is None else literal(f"{key}=")
        return f"{name} {self.value(schema)}"

    def _typed(self, schema: Schema) -> str:
        if words := _words(schema):
            return either(map(literal, words))
        forms = [self._nested.value(schema)]
        if schema == {"type": "string"}:
            forms.append(r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/""")
        elif isinstance(schema.get("const"), str):
            forms.append(literal(repr(schema["const"])))
        return either(forms)


class XmlValues(_Arguments):
    """`<parameter=name>\\ntext\\n</parameter>\\n`. Only the schema tells the text `2` from the number."""

    separator = ""
    _END = "\n</parameter>\n"
    _STARTS = (
        ("number", r"[-0-9](?s:.*)"),
        ("integer", r"[-0-9](?s:.*)"),
        ("array", r"\[(?s:.*)"),
        ("object", r"\{(?s:.*)"),
        ("boolean", r"(true|false|True|False)\s*"),
        ("null", r"(null|None)\s*"),
    )

    def _member(self, key: str | None, schema: Schema | bool) -> str:
        if key is not None and ">" in key:
            raise ValueError(f"{key!r} cannot be the name of a parameter")
        name = r"/<parameter=[\w-]+>\n/" if key is None else literal(f"<parameter={key}>\n")
        alternatives, types = self._alternatives(schema), argument_types(self._parameters, key)
        if all({"type": kind} in alternatives for kind in {"string", *types} - {"integer"}) and (
            "integer" not in types or "number" in types or {"type": "integer"} in alternatives
        ):  # Whatever a text is taken for, it is valid.
            return f"{name} {self._text(ANY_TEXT)}"
        others = "|".join(start for kind, start in self._STARTS if kind in types)
        exclusion = rf" & ~/\s*({others})/" if others else ""
        return f"{name} {_one_of(self._ended(part, exclusion) for part in alternatives)}"

    def _ended(self, schema: Schema, exclusion: str) -> str:
        if words := _words(schema):
            return either(literal(word + self._END) for word in words)
        if isinstance(schema.get("const"), str):
            return self._text(_raw_constant(schema["const"], "</parameter>") + exclusion)
        if schema.get("type") == "string":
            return self._text(_raw_string(schema) + exclusion)
        return f"{self._nested.value(schema)} {literal(self._END)}"

    def _text(self, text: str) -> str:
        return self._rules.terminal(f"{self._rules.text_without('</parameter>', text)} {literal(self._END)}")


def _one_of(expressions: Iterable[str]) -> str:
    if not (alternatives := list(expressions)):
        raise ValueError("a part of the schema allows no value")
    return either(alternatives)


def _words(schema: Schema) -> list[str]:
    """Return Python's and JSON's spellings of the booleans or the null that a schema allows."""
    return [
        spelling
        for python, word in PYTHON_WORDS.items()
        if schema.get("type") == type_of(json.loads(word)) or schema.get("const", ...) is json.loads(word)
        for spelling in (python, word)
    ]


def _bounds(schema: Schema, suffix: str) -> tuple[int, int | None]:
    least, most = int(schema.get(f"min{suffix}", 0)), schema.get(f"max{suffix}")
    if least < 0 or (most is not None and most < least):
        raise ValueError(f"'min{suffix}' and 'max{suffix}' allow no value")
    return least, None if most is None else int(most)


def _raw_constant(value: str, end: str) -> str:
    if end in value:
        raise ValueError(f"a string cannot hold {end!r}")
    return literal(value)


def _raw_string(schema: Schema) -> str:
    """Return a terminal for the strings of a schema, without quotes or escapes."""
    from llguidance import regex_to_lark

    least, most = _bounds(schema, "Length")
    patterns = [f"(?s:.{{{least},{'' if most is None else most}}})"]
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise ValueError(f"the format {schema['format']!r} is not supported")
        patterns.append(_FORMATS[schema["format"]])
    if "pattern" in schema:  # It may match anywhere, unless it is anchored.
        start, body, end = re.fullmatch(r"(?s)(\^?)((?:\\.|.)*?)(\$?)", schema["pattern"]).groups()  # type: ignore[union-attr]
        patterns.append(f"{'' if start else '(?s:.*)'}(?:{body}){'' if end else '(?s:.*)'}")
    return " & ".join(f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns)
