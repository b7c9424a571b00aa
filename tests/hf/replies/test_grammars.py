"""Whatever a reply's grammar allows is read as valid calls, and it allows what the real templates write."""

import datetime
import json
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from .common import FORMATS, calls_of, model, tool

_NODE = {
    "type": "object",
    "properties": {"value": {"type": "integer"}, "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["value"],
    "additionalProperties": False,
}
TOOLS = [
    tool("nothing"),
    tool(
        "get-weather.now",
        {
            "città": {"type": "string"},
            "unit": {"enum": ['°"C\\', "it's\n", "</tool_call>", "", "5", 7, None]},
            "days": {"type": "integer", "minimum": -3, "maximum": 40},
            "sure": {"type": "boolean"},
        },
        required=["unit"],
    ),
    tool(
        "linked",
        {"head": {"$ref": "#/$defs/node"}, "again": {"$ref": "#"}},
        required=["head"],
        **{"$defs": {"node": _NODE}},
    ),
    tool(
        "lists",
        {
            "tags": {
                "type": "array",
                "items": {"type": "string", "pattern": "^[a-c/]{2}\\d$"},
                "minItems": 1,
                "maxItems": 3,
            },
            "pair": {
                "type": "array",
                "prefixItems": [{"type": "number", "minimum": 0.5, "maximum": 9}, {"const": {"a b": [True, "x"]}}],
                "items": False,
            },
            "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
            "odd": {
                "type": "object",
                "properties": {'a:"b\\': {"type": "null"}},
                "required": ['a:"b\\'],
                "additionalProperties": False,
            },
        },
    ),
    tool(
        "unions",
        {
            "text": {"type": ["string", "null"]},
            "either": {
                "anyOf": [{"type": "string", "minLength": 1}, {"type": "integer", "minimum": 10}, {"type": "null"}]
            },
            "id": {"allOf": [{"type": "string"}], "format": "uuid", "description": "An id."},
            "link": {"type": "string", "pattern": "^ab", "maxLength": 6},
            "any": {},
        },
        required=["text", "either"],
    ),
]
PARAMETERS = {entry["function"]["name"]: entry["function"]["parameters"] for entry in TOOLS}
STRICT = [entry | {"function": entry["function"] | {"strict": True}} for entry in TOOLS]
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
}


def allowed(subject, mask, tokens):
    words = np.zeros((len(subject.tokenizer) + 31) // 32, np.int32)
    mask.fill(tokens, words)
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))


def allowed_start(subject, mask, tokens, draft):
    refused = (at for at, token in enumerate(draft) if token not in allowed(subject, mask, tokens + draft[:at]))
    return draft[: next(refused, None)]


def walk(subject, seed, **request):
    """Sample a reply under the mask. Control tokens and punctuation are likely, so that it ends."""
    mask, random, tokens = subject.mask(**request), np.random.default_rng(seed), []
    weights = np.ones(len(subject.tokenizer))
    weights[256:], weights[subject.encode("\"'\n ,:[]{}()<>\\10")] = 20, 15
    endings = [subject.encode(text) for text in ("\n</parameter>\n", "<tool_call>", "null", "None")]
    for _ in range(3000):
        if random.random() < 0.2:
            ending = endings[random.integers(len(endings))]
            tokens += allowed_start(subject, mask, tokens, ending)
        choices = allowed(subject, mask, tokens)
        token = int(random.choice(choices, p=weights[choices] / weights[choices].sum()))
        if token in subject.stops:
            return tokens
        tokens.append(token)
    pytest.fail(f"The reply does not end: {subject.tokenizer.decode(tokens)!r}")


def accepts(subject, tokens, **request):
    mask = subject.mask(**request)
    reply = [*tokens, min(subject.stops)]
    return allowed_start(subject, mask, [], reply) == reply


def checked_walks(name, walks, **request):
    subject = model(name)
    for seed in range(walks):
        tokens = walk(subject, seed, **request)
        message = subject.read(tokens, **request)
        for called, arguments in calls_of(message):
            jsonschema.validate(arguments, PARAMETERS[called], format_checker=jsonschema.FormatChecker())
        yield message, subject.tokenizer.decode(tokens)


@pytest.mark.parametrize("walks", [15, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMATS)
def test_required_calls_are_valid(name, walks):
    called = set()
    for message, text in checked_walks(name, walks, tools=TOOLS, tool_choice="required"):
        assert message["content"] is None, text
        called |= {called for called, _ in calls_of(message)}
    assert len(called) >= 4


@pytest.mark.parametrize("name", FORMATS)
def test_a_named_function_is_called_once(name):
    choice = {"type": "function", "function": {"name": "unions"}}
    for message, text in checked_walks(name, 5, tools=TOOLS, tool_choice=choice):
        assert [called for called, _ in calls_of(message)] == ["unions"], text


@pytest.mark.parametrize("name", FORMATS)
def test_strict_calls_among_text_are_valid_and_limited(name):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:2]}}
    for message, text in checked_walks(name, 8, tools=STRICT, tool_choice=choice, parallel_tool_calls=False):
        assert [called for called, _ in calls_of(message)] in ([], ["nothing"], ["get-weather.now"]), text


@pytest.mark.parametrize("name", FORMATS)
def test_with_a_schema_and_tools_a_reply_is_calls_or_that_json(name):
    kinds = set()
    for message, _ in checked_walks(name, 14, tools=STRICT[:1], schema=ANSWER):
        kinds.add("tool_calls" in message)
        if "tool_calls" in message:
            assert message["content"] is None
        else:
            jsonschema.validate(json.loads(message["content"]), ANSWER)
    assert kinds == {False, True} or name == "llama3_1"


@pytest.mark.parametrize("name", FORMATS[:-1])
def test_the_grammar_allows_what_the_template_writes(name):
    subject = model(name)
    limited = {"id": "01234567-89ab-cdef-0123-456789abcdef", "link": "abc"}  # LFM2 has to put these in double quotes.
    calls = [
        ("get-weather.now", {"città": "Zürich", "unit": '°"C\\', "days": -3, "sure": True}),
        ("linked", {"head": {"value": 1, "next": {"value": 20}}}),
        ("lists", {"tags": ["a/1", "bc2"], "pair": [0.75, {"a b": [True, "x"]}], "counts": {"k": 1, "l": 2}}),
        ("unions", {"text": "3 <b>\n", "either": 10} | ({} if name.startswith("lfm") else limited) | {"any": [1]}),
        ("nothing", {}),
    ]
    for call in calls:
        tokens = subject.written([call], reasoning="Hm.")
        for request in (
            {"tools": TOOLS, "tool_choice": "required"},
            {"tools": STRICT},
            {"tools": STRICT, "schema": ANSWER},
            {"tools": TOOLS, "parallel_tool_calls": False},
        ):
            assert accepts(subject, tokens, **request), (call, request.keys())
            assert calls_of(subject.read(tokens, **request)) == [call]
        assert name == "llama3_1" or not accepts(subject, tokens, tools=TOOLS, tool_choice="none")
    if name not in ("llama3_1", "gptoss"):
        tokens = subject.written(calls, reasoning="Hm.")
        assert accepts(subject, tokens, tools=TOOLS, tool_choice="required")
        assert calls_of(subject.read(tokens, tools=TOOLS, tool_choice="required")) == calls
        assert not accepts(subject, tokens, tools=TOOLS, parallel_tool_calls=False)
    text, answer = (subject.written(content=content, reasoning="Hm.") for content in ("No.", '{"name": "nothing"}'))
    assert accepts(subject, text, tools=STRICT) and accepts(subject, text, tools=TOOLS, tool_choice="none")
    assert not accepts(subject, text, tools=TOOLS, tool_choice="required")
    assert accepts(subject, answer, schema=ANSWER) and accepts(subject, answer, schema=ANSWER, tools=STRICT)
    assert subject.read(answer, schema=ANSWER, tools=STRICT)["content"] == '{"name": "nothing"}'


class Leaf(pydantic.BaseModel):
    kind: Literal["a", "b"]
    day: datetime.date | None = None


class Tree(pydantic.BaseModel):
    leaves: list[Leaf] = pydantic.Field(max_length=2)
    child: "Tree | None" = None


_ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "$id": "https://example.com/tool",
    "properties": {"a": {"$ref": "#/definitions/a~1b"}, "b": {"$ref": "#/properties/a"}},
    "required": ["a", "b"],
    "definitions": {"a/b": {"type": "integer", "minimum": 3, "maximum": 4}},
}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "lfm2"])
@pytest.mark.parametrize("parameters", [Tree.model_json_schema(), _ZOD], ids=["pydantic", "zod"])
def test_schemas_that_libraries_write(name, parameters):
    subject, tools = model(name), [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    request = {"tools": tools, "tool_choice": tools[0]}
    for seed in range(3):
        ((_, arguments),) = calls_of(subject.read(walk(subject, seed, **request), **request))
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize(
    ("day", "is_valid"), [("2024-02-29", True), ("2023-02-29", False), ("2023-04-31", False), ("1999-12-31", True)]
)
def test_a_raw_string_keeps_to_its_format(day, is_valid):
    subject, tools = model("qwen3_coder"), [tool("f", {"day": {"type": "string", "format": "date"}}, strict=True)]
    assert accepts(subject, subject.written([("f", {"day": day})]), tools=tools) == is_valid


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "minProperties": 1}, "minProperties"),
        ({"type": "string", "format": "made-up"}, "format"),
        ({"enum": [1, 5], "minimum": 3}, "minimum"),
        ({"allOf": [{"maximum": 5}, {"maximum": 3}]}, "maximum"),
        ({"type": "array", "minItems": 2, "maxItems": 1}, "no value"),
        ({"$ref": "other.json"}, "reference"),
        ({"$ref": "#/properties/a"}, "nest too deeply"),
        ({"properties": 3}, "not a valid JSON schema"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused(name, schema, cause):
    subject = model(name)
    with pytest.raises(ValueError, match=cause):
        subject.mask(tools=[tool("f", {"a": schema}, strict=True)])
    assert subject.mask(tools=[tool("f", {"a": schema}), tool("g", strict=True)])


def test_a_schema_that_expands_without_bound_is_refused():
    levels = {f"d{at}": {"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(40)} | {"d40": {"type": "null"}}
    with pytest.raises(ValueError, match="expands"):
        model("gemma4").mask(tools=[tool("f", {"a": {"$ref": "#/$defs/d0"}}, strict=True, **{"$defs": levels})])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"tools": [tool('a" | "b')]}, "name must be"),
        ({"tools": [tool("f"), tool("f")]}, "Two tools"),
        ({"tools": [tool(f"f{at}") for at in range(129)]}, "limit is 128"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "must have the form"),
        ({"tools": [tool("f", type="array")]}, "of type object"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [tool("f")], "tool_choice": tool("g")}, "not in tools"),
        ({"tools": [tool("f")], "tool_choice": "any"}, "tool_choice must be"),
    ],
)
def test_bad_tools_are_refused(request_, cause):
    with pytest.raises(ValueError, match=cause):
        model("qwen3").format.grammar([], **request_)


def test_a_free_reply_has_no_grammar():
    assert model("qwen3").format.grammar([], tools=TOOLS) is None


def test_reasoning_is_optional_unless_the_prompt_opens_or_closes_it():
    answer = '{"name": "a"}'
    for name, replies in {
        "qwen3": {answer: True, f"<think>a</think>\n\n{answer}": True},
        "qwen3_5_think": {answer: False, f"a</think>{answer}": True},
        "gemma4_v10": {answer: True, f"<|channel>thought\na<channel|>{answer}": False},
    }.items():
        assert {text: accepts(model(name), model(name).encode(text), schema=ANSWER) for text in replies} == replies
