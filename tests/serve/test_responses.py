"""/v1/responses, through the real client and against its types."""

import base64
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from inference.serve.gate import Ticket

from ..cli.test_images import llava, stock_text  # noqa: F401
from . import running, tool_user
from .tool_user import ANSWER, ARGUMENTS, REASONING

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Forecasts", "parameters": PARAMETERS}
TOOL = {"type": "function", **FUNCTION}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tool_user.serving(tmp_path_factory.mktemp("tool_user")) as clients:
        yield clients


def create(server, input="Is it warm?", **options):
    raw = server.openai.responses.with_raw_response.create(model="tiny", input=input, **options)
    return Response.model_validate_json(raw.text, strict=True)


def streamed(server, **options):
    """Return the events, after checking each against the client's types and all against the final response."""
    text = server.http.post("/v1/responses", json={"input": "Is it warm?", "stream": True} | options).text
    blocks = [block.split("\n") for block in text.removesuffix("\n\n").split("\n\n")]
    events = [EVENT.validate_json(data.removeprefix("data: "), strict=True) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    if events[-1].type != "error":
        output = events[-1].response.output
        assert [event.item for event in events if event.type == "response.output_item.done"] == output
        for index, item in enumerate(output):
            deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
            assert {event.item_id for event in deltas} <= {item.id}
            assert "".join(event.delta for event in deltas) == text_of(item)
    return events


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def stock_prompt(messages, **options):
    return tool_user.tokenizer().apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def test_text_with_instructions(server):
    response = create(server, instructions="Be brief.", store=False, metadata={"a": "b"}, temperature=0.5)
    prompt = stock_prompt([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it warm?"}])
    assert server.prompts[-1] == prompt
    assert (response.status, response.output_text, response.model) == ("completed", ANSWER, "tiny")
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0.5)
    tokens = len(tool_user.tokenizer().encode(prompt))
    assert (response.usage.input_tokens, response.usage.output_tokens) == (tokens, 3)


@pytest.mark.parametrize("method", ["create", "parse"])
def test_a_responses_own_items_are_accepted_as_input(server, method):
    send, tools = getattr(server.openai.responses, method), [TOOL | {"strict": True}]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Is it warm?"}]}]
    reasoning, call = send(model="tiny", input=items, tools=tools).output
    assert (text_of(reasoning), call.name, call.arguments) == (REASONING, "weather", ARGUMENTS)
    items += [reasoning, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Clear"}]
    answer = send(model="tiny", input=items, tools=tools)
    assert answer.output_text == ANSWER

    calls = [{"function": {"name": "weather", "arguments": json.loads(ARGUMENTS)}}]
    messages = [
        {"role": "user", "content": "Is it warm?"},
        {"role": "assistant", "content": "", "reasoning_content": REASONING, "tool_calls": calls},
        {"role": "tool", "content": "Clear"},
    ]
    functions = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    assert server.prompts[-1] == stock_prompt(messages, tools=functions)
    thanks = {"role": "user", "content": "Thanks"}
    send(model="tiny", input=[*items, *answer.output, thanks])
    assert server.prompts[-1] == stock_prompt([*messages, {"role": "assistant", "content": ANSWER}, thanks])


def test_the_events_of_text_and_of_a_call(server):
    def kinds(events):
        return " ".join(event.type.removeprefix("response.") for event in events)

    assert kinds(streamed(server)) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.delta "
        "output_text.done content_part.done output_item.done completed"
    )
    events = streamed(server, tools=[TOOL])
    assert "reasoning_text.done content_part.done output_item.done output_item.added function_call" in kinds(events)
    assert kinds(events).endswith("function_call_arguments.done output_item.done completed")
    response = events[-1].response
    assert list(map(text_of, response.output)) == [REASONING, ARGUMENTS]
    assert response.usage.output_tokens_details.reasoning_tokens == 3


def test_the_clients_helpers_parse_text_and_calls(server):
    class Sky(pydantic.BaseModel):
        sky: Literal["dull"]

    class weather(pydantic.BaseModel):
        city: str

    responses, options = server.openai.responses, {"model": "tiny", "input": "Hi", "max_output_tokens": 200}
    assert responses.parse(text_format=Sky, temperature=0, **options).output_parsed == Sky(sky="dull")
    with responses.stream(text_format=Sky, temperature=0, **options) as stream:
        assert stream.get_final_response().output_parsed == Sky(sky="dull")
    with responses.stream(tools=[openai.pydantic_function_tool(weather)], **options) as stream:
        assert stream.get_final_response().output[-1].parsed_arguments == weather(city="Oslo")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "clock"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]},
    ],
)
def test_tool_choice_decides_the_call(server, choice):
    tools = [TOOL, {"type": "function", "name": "clock"}]
    response = create(server, tools=tools, tool_choice=choice, temperature=0, max_output_tokens=200)
    assert (response.output[-1].name, response.tool_choice.to_dict()) == ("clock", choice)


def test_an_answer_cut_short_is_incomplete(server):
    for response in create(server, max_output_tokens=1), streamed(server, max_output_tokens=1)[-1].response:
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output[0].status, response.output_text) == ("incomplete", '{"sky":')


def test_reasoning_effort_reaches_the_template(server):
    create(server, reasoning={"effort": "none", "summary": "auto"}, max_output_tokens=1)
    assert server.prompts[-1] == stock_prompt([{"role": "user", "content": "Is it warm?"}], enable_thinking=False)


def test_an_image_in_the_input(llava):  # noqa: F811
    def question(url):
        parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "Hi"}]
        return [{"role": "user", "content": parts}]

    url = "data:image/png;base64," + base64.b64encode((llava / "a.png").read_bytes()).decode()
    with running.serving(llava) as server:
        response = create(server, question(url), max_output_tokens=6, temperature=0)
        assert response.output_text == stock_text(llava, "Q:<image>Hi A:", "a", suppress_tokens=[])
        with pytest.raises(openai.BadRequestError, match="not a data URL"):
            create(server, question((llava / "a.png").as_uri()))


def test_a_failure_ends_the_stream_with_an_error(server, monkeypatch):
    async def fail(ticket):
        raise RuntimeError("The model broke")

    monkeypatch.setattr(Ticket, "next_event", fail)
    assert "The model broke" in streamed(server)[-1].message
    with pytest.raises(openai.APIError, match="The model broke"):
        list(server.openai.responses.create(model="tiny", input="Hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the earlier items in 'input'"),
        ({"store": True}, "store", "stores nothing"),
        ({"background": True}, "background", "nothing in the background"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "no built-in tools"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "function, allowed_tools"),
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "function_call_output"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": ""}]}, "input.0.call_id", "required"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0", "input_image"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input", "must follow"),
        ({"input": "a" * 5000}, "input", "'input' has"),
        ({"max_output_tokens": 0}, "max_output_tokens", "'max_output_tokens'"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "exceed"),
        ({"temperature": 3}, "temperature", "'temperature'"),
        ({"reasoning": {"effort": "endless"}}, "reasoning.effort", "'reasoning.effort'"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "a"}}}}, "text.format", "schema"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": 1}}}, "text.format.schema", "Invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_of_this_api(server, fields, field, cause):
    response = server.http.post("/v1/responses", json={"input": "Hi"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert cause in error["message"]
    assert not any(name in error["message"] for name in ("'messages", "response_format", "max_completion_tokens"))
