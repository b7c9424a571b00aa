"""The body of a request to /v1/responses, and its translation to that of a chat completion."""

import re
from typing import Annotated, Any, Literal, Union

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from .errors import RequestError
from .schemas import Body, ChatBody, Fields, NonEmptyList, StreamOptions, StringMap

Json = dict[str, Any]
_SAME_IN_CHAT = {
    *("model", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "seed", "chat_template_kwargs", "cache_salt"),
}
_NAMES_HERE = {
    "messages": "input",
    "": "",  # A tool has no `.function` here.
    "tool_call_id": "call_id",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_CHAT_FIELD = re.compile(r"(?<=')messages\b[\w.]*|\b\w+_\w+(?:\.json_schema)?|(?<=\d)\.function\b")


def _one_of(**kinds: type[Fields]) -> Any:
    """Return a union that `type` chooses from, by default its first member. Errors leave out tags with a bracket."""
    first = next(iter(kinds))
    members = tuple(Annotated[kind, Tag(f"[{name}]")] for name, kind in kinds.items())
    chooser = Discriminator(
        lambda item: f"[{item.get('type') or first}]" if isinstance(item, dict) else None,
        custom_error_type="unsupported",
        custom_error_message=f"It must be an object whose type is one of: {', '.join(kinds)}",
    )
    return Annotated[Union[members], chooser]  # noqa: UP007


def _refused(advice: str) -> Any:
    """Return the type of a field that may only be false or empty."""

    def check(value: Any) -> Any:
        if value:
            raise ValueError(advice)
        return value

    return Annotated[Any, AfterValidator(check)]


class _Text(Fields):
    type: str = ""
    text: str
    # Clients send these back with an earlier answer.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class _Image(Fields):
    type: str
    image_url: str
    detail: str = "auto"

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


_Part: Any = _one_of(input_text=_Text, output_text=_Text, input_image=_Image)
_Texts = Annotated[list[_Text], Field(fail_fast=True)]
_Content = str | Annotated[list[_Part], Field(fail_fast=True)]


class _Item(Fields):
    type: str = "message"
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str | None = None


class _Reasoning(_Item):
    content: _Texts = Field([])
    summary: _Texts = Field([])
    encrypted_content: str | None = None


class _Call(_Item):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class _CallOutput(_Item):
    call_id: str
    output: _Content
    name: str | None = None


_InputItem: Any = _one_of(message=_Message, reasoning=_Reasoning, function_call=_Call, function_call_output=_CallOutput)


class _Function(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Literal[False] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_function(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") != "function":
            raise ValueError("Only tools of type function are supported: this server has no built-in tools")
        return data

    def as_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type", "defer_loading"}, exclude_none=True)}


class _AllowedTools(Fields):
    type: str
    mode: Literal["auto", "required"]
    tools: NonEmptyList[_Function]

    def as_chat(self) -> Json:
        tools = [tool.as_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


_ToolChoice: Any = _one_of(function=_Function, allowed_tools=_AllowedTools)


class _TextOptions(Fields):
    format: Json = Field(default={"type": "text"})
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Fields):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    """Has no effect, since the response has the whole reasoning."""


_History: Any = _refused("This server stores nothing: send the earlier items in 'input'")
_Store: Any = _refused("This server stores nothing: leave it out, or set it to false")
_Background: Any = _refused("This server runs nothing in the background: leave it out, or use 'stream'")


class ResponsesBody(Body):
    input: str | NonEmptyList[_InputItem]
    instructions: str | None = None
    tools: list[_Function] = Field([], fail_fast=True)
    tool_choice: str | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    stream: bool = False
    # The chat's body checks these.
    max_output_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    seed: Any = None
    chat_template_kwargs: Any = None
    cache_salt: Any = None
    # Only the values that ask for nothing are accepted.
    previous_response_id: _History = None
    conversation: _History = None
    store: _Store = False
    background: _Background = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    stream_options: StreamOptions = StreamOptions()
    # These have no effect on the answer.
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    metadata: StringMap = Field({})
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    def as_chat(self) -> ChatBody:
        """Raise a `RequestError` that `with_own_names` should rename, if the chat's body refuses a value."""
        items = [_Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        options = {name: value for name, value in self.text.format.items() if name != "type"}
        fields = {name: getattr(self, name) for name in _SAME_IN_CHAT} | {
            "messages": system + _messages(items),
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": self.text.format.get("type"), "json_schema": options or None},
            "reasoning_effort": self.reasoning.effort,
            "max_completion_tokens": self.max_output_tokens,
        }
        return ChatBody.of(fields)

    def settings(self) -> Json:
        """Return the fields that a response repeats."""
        names = ("instructions", "parallel_tool_calls", "max_output_tokens", "temperature", "top_p", "metadata")
        choice = self.tool_choice
        return {name: getattr(self, name) for name in (*names, "store", "truncation", "previous_response_id")} | {
            "tools": [tool.model_dump(exclude={"defer_loading"}) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "text": self.text.model_dump(),
            "reasoning": self.reasoning.model_dump(),
        }


def with_own_names(error: RequestError) -> RequestError:
    """Rename the fields of a chat request in an error to those that the client sent."""

    def renamed(text: str) -> str:
        return _CHAT_FIELD.sub(lambda match: _NAMES_HERE.get(match[0].partition(".")[0], match[0]), text)

    fields = error.body["error"]
    field = fields["param"] and renamed(f"'{fields['param']}")[1:]
    return RequestError(error.status, renamed(fields["message"]), field, fields["code"])


def _messages(items: list[Any]) -> list[Json]:
    """Make one assistant's message of each run of its reasoning, text and calls."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, _CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
        if isinstance(item, _Message):
            parts = [_Text(text=item.content)] if isinstance(item.content, str) else item.content
            messages[-1]["content"] += [part.as_chat() for part in parts]
        elif isinstance(item, _Reasoning):
            messages[-1]["reasoning_content"] += [part.text for part in item.content or item.summary]
        else:
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1]["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
    for message in messages:
        if message["role"] == "assistant":
            message["reasoning_content"] = "\n".join(message["reasoning_content"])
            message["content"] = message["content"] or ""
    return messages


def _content(content: Any) -> Any:
    return content if isinstance(content, str) else [part.as_chat() for part in content] or ""
