"""What a request asks of a reply: OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`, and a schema."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .schemas import ASSERTIONS, Schema

MAX_TOOLS = 128
ToolChoice = str | Mapping[str, Any] | None
_NAME = re.compile(r"[\w./-]{1,128}")


@dataclass(frozen=True)
class ReplyRequest:
    schema: Schema | None
    """The schema of an answer that is not a call."""
    tools: dict[str, Schema]
    """The parameters of each tool that may be called."""
    strict: frozenset[str]
    """The tools whose arguments must match their parameters."""
    required: bool
    parallel: bool
    constrains_calls: bool

    @classmethod
    def of(
        cls, schema: Schema | None, tools: Sequence[Mapping[str, Any]], tool_choice: ToolChoice, parallel: bool
    ) -> "ReplyRequest":
        functions = _functions(tools)
        mode, names = _choice(tool_choice, list(functions))
        if unknown := [name for name in names if name not in functions]:
            raise ValueError(f"tool_choice names {unknown[0]!r}, which is not in tools")
        required = mode in ("required", "named")
        if required and not names:
            raise ValueError("tool_choice requires a call, but there are no tools")
        allowed = {name: _parameters(functions[name]) for name in names}
        strict = frozenset(name for name in allowed if required or functions[name].get("strict"))
        is_limited = bool(strict) or not parallel or len(allowed) < len(functions) or schema is not None
        return cls(schema, allowed, strict, required, parallel and mode != "named", bool(functions) and is_limited)

    def enforced(self) -> dict[str, Schema]:
        """Return the schema that the grammar enforces on each tool's arguments."""
        return {name: schema if name in self.strict else {"type": "object"} for name, schema in self.tools.items()}


def _functions(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"There are {len(tools):,} tools; the limit is {MAX_TOOLS}")
    functions = {}
    for tool in tools:
        name = _name(tool)
        if not _NAME.fullmatch(name):
            raise ValueError(f"A tool's name must be 1 to 128 letters, digits or characters of _-./: {name[:128]!r}")
        if name in functions:
            raise ValueError(f"Two tools are named {name!r}")
        functions[name] = tool["function"]
    return functions


def _name(tool: Any) -> str:
    match tool:
        case {"type": "function", "function": {"name": str() as name}}:
            return name
    raise ValueError('A tool must have the form {"type": "function", "function": {"name": ...}}')


def _choice(tool_choice: ToolChoice, names: list[str]) -> tuple[str, list[str]]:
    match tool_choice:
        case "none":
            return "none", []
        case None | "auto" | "required":
            return str(tool_choice or "auto"), names
        case {"type": "function"}:
            return "named", [_name(tool_choice)]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return mode, list(map(_name, tools))
    raise ValueError('tool_choice must be "none", "auto", "required", a function, or allowed_tools')


def _parameters(function: Mapping[str, Any]) -> Schema:
    """Return the schema of a function's arguments. Unless it says so, a function takes none but those that it lists."""
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ValueError(f"The parameters of {function['name']!r} must be a JSON schema of type object")
    match schema:
        case {"properties": {**listed}} if ASSERTIONS & schema.keys() <= {"type", "properties", "required"}:
            required = schema.get("required", [])
            if isinstance(required, list) and all(isinstance(key, str) and key in listed for key in required):
                return {"type": "object", **schema, "additionalProperties": False}
    return {"type": "object", **schema}
