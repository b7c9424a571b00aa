"""The bodies of requests. A field that is not listed is refused, and one that is null counts as absent.

pydantic holds the GIL while it parses and validates. So a body's structure has a limit, and the validation of every
list and mapping stops at its first error: there would otherwise be an error object for each of a million items.
"""

from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, WrapValidator, model_validator

from ..hf.grammar import response_schema
from .errors import RequestError

MAX_CHOICES, MAX_INPUTS, MAX_MESSAGES, MAX_TOOLS = 128, 2048, 2048, 128
_JSON_LIMITS = [("arrays and objects", b"[{", 50_000), ("keys", b":", 200_000), ("values", b",", 1_000_000)]
"""What a body's JSON may hold: the name of each part, the symbols that count it, and its limit."""
_SMALLEST_JSON_LIMIT = min(limit for *_, limit in _JSON_LIMITS)
Json = dict[str, Any]
Item = TypeVar("Item")
NonEmptyList = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
EmptyList = Annotated[list[Any], Field(max_length=0)]
Ignored = Annotated[Any, Field(exclude=True)]
"""A field that OpenAI's client adds to an answer, and sends back with it."""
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


StringMap = Annotated[dict[str, str], WrapValidator(_validate_fail_fast)]
LogitBias = Annotated[
    dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]], WrapValidator(_validate_fail_fast)
]


@cache
def _field_names(model_class: Any) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model_class.model_fields.items())


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _relevant_fields(cls, data: Any) -> Any:
        """Drop the nulls, and every unknown field but the first, which is enough for the error."""
        if not isinstance(data, dict):
            return data
        known = _field_names(cls)
        unknown = next((key for key, value in data.items() if value is not None and key not in known), None)
        return {key: value for key, value in data.items() if value is not None and (key in known or key == unknown)}


class Body(Fields):
    model: str | None = None
    user: str | None = None
    """Identifies the caller, and has no effect."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) > _SMALLEST_JSON_LIMIT:
            _check_structure(data)
        try:
            fields = pydantic_core.from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(400, f"The body is not valid JSON: {error}") from None
        return cls.of(fields)

    @classmethod
    def of(cls, fields: Any) -> Self:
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
    names = [str(part) for before, part in pairwise(("", *deepest["loc"])) if not _is_type_name(before, part)]
    field = ".".join(names)[:200]
    if deepest["type"] == "extra_forbidden" or deepest.get("ctx", {}).get("max_length") == 0:
        return RequestError(400, f"The field '{field}' is not supported", field, "unsupported_parameter")
    return RequestError(400, f"Invalid '{field}': {deepest['msg']}", field, "invalid_value")


def _error_depth(detail: Any) -> tuple[int, bool]:
    return len(detail["loc"]), not detail["type"].endswith("_type")


def _is_type_name(before: str | int, part: str | int) -> bool:
    """pydantic puts the member of a union into an error's location: a type, or the tag of an item of a content."""
    is_tag = isinstance(before, int) and part in ("text", "image_url")
    return is_tag or (isinstance(part, str) and (part in ("str", "constrained-str") or "[" in part))


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    schema_: Json = Field(alias="schema")
    strict: bool = True
    """The schema is enforced in either case."""


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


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
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not in OpenAI's API, but are common among servers of open models.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Field(max_length=256, fail_fast=True)] = []
    cache_salt: Annotated[str, Field(max_length=256)] = ""

    def answer_schema(self) -> Json | None:
        return response_schema(self.response_format.model_dump(by_alias=True)) if self.response_format else None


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


class ImageUrl(Fields):
    url: str
    detail: str | None = None
    """It has no effect: the model's processor chooses the resolution."""


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class FunctionCall(Fields):
    name: str
    arguments: str | Json
    parsed_arguments: Ignored = None


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall
    index: Ignored = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | NonEmptyList[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    annotations: Annotated[EmptyList, Field(exclude=True)] = []
    parsed: Ignored = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and (self.content is None or self.tool_calls or self.reasoning_content):
            raise ValueError("only the assistant's messages may lack content, or have tool calls or reasoning")
        return self


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Conversation(Body):
    """What a chat template renders."""

    messages: Annotated[NonEmptyList[Message], Field(max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: Json = {}

    @property
    def has_images(self) -> bool:
        contents = (message.content for message in self.messages if isinstance(message.content, list))
        return any(isinstance(part, ImagePart) for content in contents for part in content)

    def template_variables(self) -> Json:
        """Some templates take an effort, and others only a switch."""
        effort = self.reasoning_effort
        implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return implied | self.chat_template_kwargs


class ChatBody(Conversation, Generation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    # Clients send these by default. Only the values that have no effect are accepted.
    store: Literal[False] = False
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
