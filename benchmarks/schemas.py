"""JSON schemas that differ in kind, for tests and timing. Each bounds its strings and arrays, so that answers end."""

from typing import Any

Schema = dict[str, Any]
WORD = {"type": "string", "maxLength": 12}
TEXT = {"type": "string", "maxLength": 80}
COUNT = {"type": "integer", "minimum": 0, "maximum": 120}


def record(optional: tuple[str, ...] = (), /, **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items: Schema, most: int = 3, least: int = 0) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def of_format(name: str) -> Schema:
    return {"type": "string", "format": name}


SCHEMAS: dict[str, Schema] = {
    "flat": record(name=WORD, age=COUNT, is_member={"type": "boolean"}),
    "optional": record(("nickname", "note"), name=WORD, nickname=WORD, note=TEXT),
    "nested": record(owner=record(name=WORD, address=record(city=WORD, street=TEXT))),
    "enum": record(mood={"enum": ["happy", "sad", "neutral"]}, reason=TEXT),
    "mixed enum": record(value={"enum": [1, None, "one", [1], {"a": True}]}),
    "const": record(version={"const": 2}, title=TEXT),
    "reference": record(home={"$ref": "#/$defs/place"}, work={"$ref": "#/$defs/place"})
    | {"$defs": {"place": record(city=WORD, floor=COUNT)}},
    "map": {
        "type": "object",
        "patternProperties": {"^[a-z]{2,8}$": COUNT},
        "additionalProperties": False,
        "maxProperties": 3,
    },
    "list of records": array(record(item=WORD, quantity=COUNT), 4, 2),
    "tuple": {"type": "array", "prefixItems": [WORD, COUNT, {"type": "boolean"}], "items": False, "minItems": 3},
    "nullable": record(title=TEXT, year={"anyOf": [COUNT, {"type": "null"}]}),
    "tagged union": {"oneOf": [record(kind={"const": "cat"}, lives=COUNT), record(kind={"const": "dog"}, name=WORD)]},
    "all of": {"allOf": [record(size={"type": "integer", "minimum": 5}), record(size={"maximum": 9})]},
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, summary=TEXT),
    "formats": record(day=of_format("date"), host=of_format("ipv4"), id=of_format("uuid")),
    "multiples": record(price={"type": "integer", "minimum": -50, "exclusiveMaximum": 500, "multipleOf": 5}),
    "not ASCII": record(größe={"enum": ["groß", "小さい", "🙂"]}, 名前=WORD),
    "escapes": record(**{'a "key"\\': {"enum": ["line\nbreak", "tab\t"]}}),
    "matrix": array(array(COUNT, 3, 3), 3, 3),
    "report": record(title=TEXT, points=array(TEXT, 4, 2), tags=array(WORD), score=COUNT),
}
LONG_SCHEMA = record(title=TEXT, facts=array(record(topic=WORD, fact=TEXT, importance=COUNT), 12, 12))
"""No answer under it ends within 128 tokens."""


def json_format(schema: Schema) -> dict[str, Any]:
    """Return the field of a chat request that asks for this schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
