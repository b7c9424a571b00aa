"""The bodies of requests. A field that is not listed is refused, and one that is null counts as absent."""

from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, model_validator

from .errors import Refused

MOST_CHOICES, MOST_INPUTS = 128, 2048
Item = TypeVar("Item")
Some = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Empty = Annotated[list[Any], Field(max_length=0)]
Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=256)]
Texts = str | Some[str] | Some[int] | Some[Some[int]]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(Fields):
    model: str | None = None
    user: str | None = None
    """It names the caller, and asks for nothing."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise Refused(400, f"The body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal(error) from None


def _refusal(error: ValidationError) -> Refused:
    """Of a union's errors, the one that got furthest says most."""
    errors = error.errors(include_url=False)
    fault = max((each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]), key=_progress)
    if not fault["loc"]:
        return Refused(400, "The body must be a JSON object")
    names = [str(part) for part in fault["loc"] if not _is_type(part)]
    field = ".".join(names)[:200]
    if fault["type"] == "extra_forbidden" or fault.get("ctx", {}).get("max_length") == 0:
        return Refused(400, f"The field '{field}' is not supported", field, "unsupported_parameter")
    return Refused(400, f"Invalid '{field}': {fault['msg']}", field, "invalid_value")


def _progress(fault: Any) -> tuple[int, bool]:
    return len(fault["loc"]), not fault["type"].endswith("_type")


def _is_type(part: str | int) -> bool:
    return isinstance(part, str) and (part in ("str", "constrained-str") or "[" in part)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(Body):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Not OpenAI's, but usual among servers of open models.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False


class CompletionBody(Generation):
    prompt: Texts
    logprobs: Likeliest | None = None
    # Clients send these unasked, with the values that ask for nothing.
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Some[TextPart]
    annotations: Empty = []
    tool_calls: Empty = []

    def turn(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class TextFormat(Fields):
    type: Literal["text"]


class ChatBody(Generation):
    messages: Some[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    # As above.
    response_format: TextFormat | None = None
    store: Literal[False] = False
    tools: Empty = []
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = False
    metadata: Annotated[dict[str, Any], Field(max_length=0)] = {}
    modalities: list[Literal["text"]] = ["text"]


def listed(given: Texts) -> list[Any]:
    """Texts, or lists of token ids."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given
