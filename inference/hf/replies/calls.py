"""The ways in which models write tool calls: how each is read, and its grammar."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..grammar import json_rule
from .deltas import DeltaWriter
from .reader import Reader, Reading
from .request import ReplyRequest
from .rules import Rules, either, literal, separated
from .schemas import Schema, argument_types, has_type
from .values import GEMMA_QUOTE, PYTHON_NAME, PYTHON_WORDS, GemmaValues, JsonValues, PythonValues, XmlValues


class CallSyntax:
    opening: str
    """The marker that begins a call, or a list of calls."""
    markers: tuple[str, ...] = ()
    """Its other markers."""
    stop_tokens: tuple[str, ...] = ()
    repeats = True
    """Whether the grammar allows a reply several openings."""
    may_omit_opening = False
    short_ids = False

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        """Read what follows the opening, or raise `ValueError`."""
        raise NotImplementedError

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        """Match what follows the opening."""
        raise NotImplementedError


class Hermes(CallSyntax):
    """`<tool_call>\\n{"name": "f", "arguments": {"a": 1}}\\n</tool_call>`"""

    opening, markers = "<tool_call>", ("</tool_call>",)

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        yield from reader.spaces()
        if request.constrains_calls:
            yield from _stream_object(reader, writer, "arguments")
            yield from _close(reader, "</tool_call>")
        else:
            text = yield from _bracketed(reader, end="</tool_call>")
            yield from _close(reader, "</tool_call>")
            writer.calls([name_and_arguments(loads(reader.markers.spell(text)))])

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        return rf'"\n" {_objects(rules, request, "arguments")} "\n" {rules.marked("</tool_call>")}'


class PlainHermes(Hermes):
    """For a model that only its prompt has told about tools. Allowed several calls and nothing else, it never stops."""

    repeats = False


class Llama(CallSyntax):
    """`{"name": "f", "parameters": {"a": 1}}`, as the whole reply or after `<|python_tag|>`. The template takes one."""

    opening, stop_tokens = "<|python_tag|>", ("<|eom_id|>", "<|eot_id|>")
    repeats, may_omit_opening = False, True

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        yield from reader.spaces()
        if request.constrains_calls:
            yield from _stream_object(reader, writer, "parameters")
        else:
            writer.calls([name_and_arguments(loads(reader.markers.spell((yield from _bracketed(reader)))))])

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        return _objects(rules, request, "parameters")


class MistralList(CallSyntax):
    """`[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}, ...]`"""

    opening, repeats, short_ids = "[TOOL_CALLS]", False, True

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        yield from reader.spaces()
        if request.constrains_calls:
            while (yield from reader.take("[", ", ", "]")) in ("[", ", "):
                yield from _stream_object(reader, writer, "arguments")
        else:
            calls = loads(reader.markers.spell((yield from _bracketed(reader))))
            writer.calls(list(map(name_and_arguments, calls if isinstance(calls, list) else [calls])))

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        call = _objects(rules, request, "arguments", id={"type": "string", "pattern": "^[a-zA-Z0-9]{9}$"})
        return f'" "? "[" {separated(call, ", ", most=None if request.parallel else 1)} "]"'


class Mistral(CallSyntax):
    """`[TOOL_CALLS]f[ARGS]{"a": 1}`. Some versions write `[CALL_ID]` and an id after the name."""

    opening, markers, short_ids = "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]"), True

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        header = reader.markers.spell((yield from reader.text_before("[ARGS]")))
        yield from read_json_arguments(reader, writer, request, header.partition("[CALL_ID]")[0].strip())

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        between = f"({rules.marked('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {rules.marked('[ARGS]')}"
        return either(f"{literal(name)} {between} {rules.json(schema)}" for name, schema in request.enforced().items())


class Xml(CallSyntax):
    """`<tool_call>\\n<function=f>\\n<parameter=a>\\n1\\n</parameter>\\n</function>\\n</tool_call>`"""

    opening, markers = "<tool_call>", ("</tool_call>",)

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        yield from reader.spaces()
        yield from reader.expect("<function=")
        name, arguments = (yield from reader.text_before(">")), {}
        yield from reader.spaces()
        while (yield from reader.expect("<parameter=", "</function>")) == "<parameter=":
            key = reader.markers.spell((yield from reader.text_before(">")))
            text = reader.markers.spell((yield from reader.text_before("\n</parameter>", "</parameter>\n")))
            arguments[key] = self._as_json(text.removeprefix("\n"), argument_types(request.tools.get(name, {}), key))
            yield from reader.spaces()
        yield from _close(reader, "</tool_call>")
        writer.calls([(name, _checked("{" + ", ".join(f"{_dumps(key)}: {arguments[key]}" for key in arguments) + "}"))])

    @staticmethod
    def _as_json(text: str, types: set[str]) -> str:
        with suppress(ValueError):
            source = PYTHON_WORDS.get(text.strip(), text.strip())
            value = loads(source)
            if not isinstance(value, str) and (has_type(value, types) or "string" not in types):
                return source
        return _dumps(text)

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        calls = _calls(rules, request, XmlValues, "\n<function={}>\n")
        return rf'{calls} "</function>\n" {rules.marked("</tool_call>")}'


class Gemma(CallSyntax):
    """`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`"""

    opening, markers, stop_tokens = "<|tool_call>", ("<tool_call|>", GEMMA_QUOTE), ("<|tool_response>", "<turn|>")

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        yield from reader.expect("call:")
        name: list[str] = []
        yield from reader.until(name.append, "{", "<tool_call|>")
        text = yield from _bracketed(reader, (GEMMA_QUOTE,), "<tool_call|>")
        yield from _close(reader, "<tool_call|>")
        pieces = text.split(reader.markers.mark(GEMMA_QUOTE))
        pieces[1::2] = (_dumps(reader.markers.spell(string)) for string in pieces[1::2])
        pieces[::2] = (re.sub(r'("[^"]*"|[^\s:,\[\]{}][^:,\[\]{}]*)(:?)', self._word, part) for part in pieces[::2])
        writer.calls([("".join(name), _checked("".join(pieces)))])

    @staticmethod
    def _word(match: re.Match[str]) -> str:
        word = match[1].strip()
        return (_dumps(word.strip('"')) if match[2] else PYTHON_WORDS.get(word, word)) + match[2]

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        return f'{_calls(rules, request, GemmaValues, "call:{}{{")} "}}" {rules.marked("<tool_call|>")}'


class Python(CallSyntax):
    """`<|tool_call_start|>[f(a=1, b='text'), ...]<|tool_call_end|>`"""

    opening, markers, repeats = "<|tool_call_start|>", ("<|tool_call_end|>",), False
    _LEXEME = re.compile(rf"""(?s)"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|{PYTHON_NAME}(?:\s*[=(])?|\)""")

    def read(self, reader: Reader, writer: DeltaWriter, request: ReplyRequest) -> Reading[None]:
        yield from reader.spaces()
        text = yield from _bracketed(reader, ('"', "'"), "<|tool_call_end|>")
        yield from _close(reader, "<|tool_call_end|>")
        writer.calls(list(map(name_and_arguments, loads(self._LEXEME.sub(self._as_json, reader.markers.spell(text))))))

    @staticmethod
    def _as_json(match: re.Match[str]) -> str:
        lexeme = match[0]
        if lexeme[0] == '"':
            with suppress(ValueError):
                return _dumps(loads(lexeme))
        if lexeme[0] in "'\"":
            escapes = r"""\\(?:['"\\abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4})"""
            return _dumps(re.sub(escapes, lambda escape: ast.literal_eval(f"'{escape[0]}'"), lexeme[1:-1]))
        if lexeme[-1] == "(":
            return f'{{"name": {_dumps(lexeme[:-1].strip())}, "arguments": {{'
        if lexeme[-1] == "=":
            return f"{_dumps(lexeme[:-1].strip())}:"
        return "}}" if lexeme == ")" else PYTHON_WORDS.get(lexeme, lexeme)

    def rule(self, rules: Rules, request: ReplyRequest) -> str:
        call = rules.rule(f'{_calls(rules, request, PythonValues, "{}(")} ")"')
        calls = separated(call, ", ", most=None if request.parallel else 1)
        return f'"[" {calls} "]" {rules.marked("<|tool_call_end|>")}'


def read_json_arguments(reader: Reader, writer: DeltaWriter, request: ReplyRequest, name: str) -> Reading[None]:
    """Read the arguments of a call. If a grammar constrains them, they will parse, and are passed on at once."""
    yield from reader.spaces()
    if request.constrains_calls:
        yield from _stream_arguments(reader, writer, name)
    else:
        writer.calls([(name, _checked(reader.markers.spell((yield from _bracketed(reader)))))])


def _stream_arguments(reader: Reader, writer: DeltaWriter, name: str) -> Reading[None]:
    """Begin a call at its first bracket, when its name is surely whole."""
    if not (yield from reader.peek("{")):
        raise ValueError("The call has no arguments")
    writer.calls([(name, "")])
    yield from reader.bracketed(lambda text: writer.arguments(reader.markers.spell(text)))


def _stream_object(reader: Reader, writer: DeltaWriter, key: str) -> Reading[None]:
    """Read a constrained call that is a JSON object."""
    yield from reader.expect('{"name": "')
    name = yield from reader.text_before('"')
    yield from reader.expect(f', "{key}": ')
    yield from _stream_arguments(reader, writer, name)
    yield from reader.until(lambda _: None, "}")
    yield from reader.take("}")


def _bracketed(reader: Reader, quotes: tuple[str, ...] = ('"',), end: str = "") -> Reading[str]:
    pieces: list[str] = []
    if not (yield from reader.bracketed(pieces.append, quotes, end)):
        raise ValueError("The brackets do not match")
    return "".join(pieces)


def _close(reader: Reader, marker: str) -> Reading[None]:
    """Pass the end of a call that is complete without it."""
    yield from reader.spaces()
    yield from reader.take(marker)


def loads(text: str) -> Any:
    """Parse JSON, in whose strings models sometimes leave line breaks as they are."""
    return json.loads(text, strict=False, parse_constant=int)  # `int` refuses NaN and Infinity.


def _dumps(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # It fails on half a surrogate pair.
    return text


def _checked(arguments: str) -> str:
    return name_and_arguments({"name": "", "arguments": arguments})[1]


def name_and_arguments(call: Any) -> tuple[str, str]:
    """Return the name and the arguments of a call's JSON object."""
    if not isinstance(call, dict) or not call.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        raise ValueError("This is not a call")
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments := loads(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError("The arguments are not an object")
    return call.get("name", ""), _dumps(arguments)


def _objects(rules: Rules, request: ReplyRequest, key: str, **optional: Schema) -> str:
    """Match a call that is a JSON object. An `$id` keeps the parameters the root of their references."""
    return either(
        rules.json(
            {
                "type": "object",
                "properties": {"name": {"const": name}, key: {"$id": "urn:tool:parameters", **schema}, **optional},
                "required": ["name", key],
                "additionalProperties": False,
            }
        )
        for name, schema in request.enforced().items()
    )


def _calls(rules: Rules, request: ReplyRequest, notation: Callable[[Rules, Schema], JsonValues], header: str) -> str:
    """Match a tool's name, as `header` writes it, and then its arguments."""
    calls = []
    for name, schema in request.enforced().items():
        json_rule(schema)  # It refuses a schema that is too large.
        try:
            calls.append(f"{literal(header.format(name))} {notation(rules, schema).arguments()}")
        except ValueError as error:
            raise ValueError(f"The parameters of {name!r} cannot be enforced in this model's format: {error}") from None
        except (TypeError, LookupError, AttributeError, RecursionError):
            raise ValueError(f"The parameters of {name!r} are not a valid JSON schema, or nest too deeply") from None
    return either(calls)
