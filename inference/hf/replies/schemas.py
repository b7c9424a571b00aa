"""Reads JSON schemas, for the formats that do not write arguments as JSON."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_NUMBER_KEYWORDS = frozenset(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"])
KEYWORDS = {
    "string": frozenset(["minLength", "maxLength", "pattern", "format"]),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "boolean": frozenset[str](),
    "null": frozenset[str](),
    "array": frozenset(["items", "prefixItems", "minItems", "maxItems"]),
    "object": frozenset(["properties", "required", "additionalProperties"]),
}
"""The keywords that are enforced for each type."""
_UNSUPPORTED = frozenset().union(
    ["oneOf", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"],
    ["uniqueItems", "contains", "minContains", "maxContains", "additionalItems", "unevaluatedItems"],
    ["patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"],
    ["dependencies", "dependentRequired", "dependentSchemas"],
)
ASSERTIONS = _UNSUPPORTED.union(["type", "enum", "const", "$ref", "anyOf", "allOf"], *KEYWORDS.values())
"""The keywords that can make a value invalid. All others are annotations."""
_TYPE_NAMES = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
_MAX_STEPS = 20_000


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def has_type(value: Any, types: Any) -> bool:
    kind = type_of(value)
    is_whole = kind == "number" and value.is_integer()
    return kind in types or (kind == "integer" and "number" in types) or (is_whole and "integer" in types)


class Expander:
    """Expands the parts of one schema into alternatives that each have one `type`, or a `const`."""

    def __init__(self, root: Schema) -> None:
        self.root, self._steps = {key: value for key, value in root.items() if key != "$id"}, 0

    def alternatives(self, schema: Schema | bool) -> Iterator[Schema]:
        """Raise `ValueError` for a keyword that the alternatives cannot express."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise ValueError(f"the schema expands to more than {_MAX_STEPS:,} parts")
        if schema is False:
            return
        rest = _assertions(schema)
        if unsupported := _UNSUPPORTED & rest.keys():
            raise ValueError(f"{min(unsupported)!r} is not supported")
        if "$ref" in rest:
            yield from self.alternatives(_merge(_resolve(self.root, rest.pop("$ref")), rest))
        elif "allOf" in rest:
            for part in rest.pop("allOf"):
                rest = _merge(part, rest)
            yield from self.alternatives(rest)
        elif "anyOf" in rest:
            for part in rest.pop("anyOf"):
                yield from self.alternatives(_merge(part, rest))
        else:
            yield from _by_type(rest)


def _by_type(schema: dict[str, Any]) -> Iterator[Schema]:
    types = _as_list(schema.pop("type", [kind for kind in KEYWORDS if kind != "integer"]))
    if "const" in schema or "enum" in schema:
        values = [schema.pop("const")] if "const" in schema else schema.pop("enum")
        if schema:
            raise ValueError(f"{min(schema)!r} is not supported beside 'enum' or 'const'")
        yield from ({"const": value} for value in values if has_type(value, types))
    else:
        yield from ({"type": kind} | {key: schema[key] for key in schema if key in KEYWORDS[kind]} for kind in types)


def _assertions(schema: Schema | bool) -> dict[str, Any]:
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    if "$id" in schema and "$ref" in str(schema):
        raise ValueError("'$id' is not supported around a '$ref'")
    return {key: value for key, value in schema.items() if key in ASSERTIONS and (key, value) != ("uniqueItems", False)}


def _merge(part: Schema | bool, rest: dict[str, Any]) -> dict[str, Any]:
    """Return a schema that asks for both."""
    own = _assertions(part)
    clashes = {key for key in own.keys() & rest.keys() if own[key] != rest[key]}
    for related in ({"properties", "additionalProperties"}, {"items", "prefixItems"}):
        if related & own.keys() and related & rest.keys():
            clashes |= related & own.keys()
    if clashes:
        raise ValueError(f"{min(clashes)!r} is not supported both inside and beside '$ref', 'anyOf' or 'allOf'")
    return own | rest


def _resolve(root: Schema, reference: str) -> Any:
    target: Any = root
    start, *path = unquote(reference).split("/")
    try:
        for step in path:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        start = ""
    if start != "#":
        raise ValueError(f"the reference {reference!r} leads to no part of the schema")
    return target


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def argument_types(parameters: Schema, key: str | None) -> set[str]:
    """Return the types that an argument may have: all of them, if the parameters do not tell. Any schema will do."""
    schemas = []
    for part in _parts(parameters, [parameters]):
        listed = part.get("properties")
        schemas.append(
            listed[key] if isinstance(listed, Mapping) and key in listed else part.get("additionalProperties")
        )
    types: set[str] = set()
    for part in _parts(parameters, schemas):
        if "type" in part:
            types.update(map(str, _as_list(part["type"])))
        elif "const" in part or "enum" in part:
            types.update(map(type_of, [part["const"]] if "const" in part else _as_list(part["enum"])))
        if part.get("nullable"):
            types.add("null")
    return types or set(KEYWORDS)


def _parts(root: Schema, pending: list[Any]) -> Iterator[Schema]:
    """Yield these schemas, and all that they refer to or combine."""
    seen = set()
    for schema in pending:
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _as_list(schema.get(keyword, []))
            if "$ref" in schema:
                with suppress(ValueError):
                    pending.append(_resolve(root, str(schema["$ref"])))
