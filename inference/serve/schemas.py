"""The bodies of requests. A field that is not listed is refused, and one that is null counts as absent.

pydantic holds the GIL while it parses and validates. So a body's structure has a limit, and the validation of every
list and mapping stops at its first error: there would otherwise be an error object for each of a million items.
"""

from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, WrapValidator, model_validator

from .errors import RequestError

MAX_CHOICES, MAX_INPUTS = 128, 2048
_JSON_LIMITS = [("arrays and objects", b"[{", 50_000), ("keys", b":", 200_000), ("values", b",", 1_000_000)]
"""What a body's JSON may hold: the name of each part, the symbols that count it, and its limit."""
Item = TypeVar("Item")
NonEmptyList = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
EmptyList = Annotated[list[Any], Field(max_length=0)]
Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
NumLogprobs = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=256)]
Texts = str | NonEmptyList[str] | NonEmptyList[int] | NonEmptyList[NonEmptyList[int]]


def _validate_fail_fast(value: Any, validate: Any) -> Any:
    """Validate a mapping so that it stops at its first error, as `fail_fast` does for a list."""
    if not isinstance(value, dict):
        return validate(value)
    return dict(entry for key, item in value.items() for entry in validate({key: item}).items())


LogitBias = Annotated[
    dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]], WrapValidator(_validate_fail_fast)
]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _relevant_fields(cls, data: Any) -> Any:
        """Drop the nulls, and every unknown field but the first, which is enough for the error."""
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        unknown = next((key for key, value in data.items() if value is not None and key not in known), None)
        return {key: value for key, value in data.items() if value is not None and (key in known or key == unknown)}


class Body(Fields):
    model: str | None = None
    user: str | None = None
    """Identifies the caller, and has no effect."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        _check_structure(data)
        try:
            fields = pydantic_core.from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(400, f"The body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal(error) from None


def _check_structure(data: bytes) -> None:
    """Refuse a body past `_JSON_LIMITS` before it is parsed. Symbols inside strings do not count."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    syntax = text[~np.logical_xor.accumulate(text == ord('"'))]
    for name, symbols, limit in _JSON_LIMITS:
        if (count := sum(np.count_nonzero(syntax == symbol) for symbol in symbols)) > limit:
            raise RequestError(
                400, f"The body has at least {count:,} {name}, and the limit is {limit:,}", code="request_too_large"
            )


def _refusal(error: ValidationError) -> RequestError:
    """Turn a validation error into a 400. Among the errors of a union's members, the deepest is the most helpful."""
    errors = error.errors(include_url=False)
    deepest = max((detail for detail in errors if detail["loc"][:1] == errors[0]["loc"][:1]), key=_error_depth)
    if not deepest["loc"]:
        return RequestError(400, "The body must be a JSON object")
    names = [str(part) for part in deepest["loc"] if not _is_type_name(part)]
    field = ".".join(names)[:200]
    if deepest["type"] == "extra_forbidden" or deepest.get("ctx", {}).get("max_length") == 0:
        return RequestError(400, f"The field '{field}' is not supported", field, "unsupported_parameter")
    return RequestError(400, f"Invalid '{field}': {deepest['msg']}", field, "invalid_value")


def _error_depth(detail: Any) -> tuple[int, bool]:
    return len(detail["loc"]), not detail["type"].endswith("_type")


def _is_type_name(part: str | int) -> bool:
    return isinstance(part, str) and (part in ("str", "constrained-str") or "[" in part)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(Body):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: LogitBias = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not in OpenAI's API, but are common among servers of open models.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False


class CompletionBody(Generation):
    prompt: Texts
    logprobs: NumLogprobs | None = None
    # Clients send these by default. Only the values that have no effect are accepted.
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | NonEmptyList[TextPart]
    name: str | None = None
    annotations: EmptyList = []
    tool_calls: EmptyList = []

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(include={"role", "content", "name"}, exclude_none=True)
        return message | {"role": "system"} if self.role == "developer" else message


class TextFormat(Fields):
    type: Literal["text"]


class ChatBody(Generation):
    messages: NonEmptyList[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    # Clients send these by default. Only the values that have no effect are accepted.
    response_format: TextFormat | None = None
    store: Literal[False] = False
    tools: EmptyList = []
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = False
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = ["text"]
    # These label or route a request at OpenAI, and have no effect on the answer.
    metadata: dict[str, Any] = {}
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None


def as_prompt_list(texts: Texts) -> list[Any]:
    """Return a prompt field as a list, whose items are strings or lists of token ids."""
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts
