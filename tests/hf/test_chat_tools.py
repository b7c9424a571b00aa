"""Conversations with tools, in OpenAI's shape, under real chat templates."""

import copy
import functools
import html
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.hf.chat import ChatTemplate

from . import real_templates
from .real_templates import MODELS


@functools.cache
def prepared(name, template=None):
    tokenizer = real_templates.tokenizer(name)
    tokenizer.chat_template = real_templates.template(template or name)
    return tokenizer, ChatTemplate(tokenizer)


def tool(name="weather", description="Forecasts", key="city", **schema):
    properties = {key: {"type": "string", "description": description, **schema}}
    parameters = {"type": "object", "properties": properties, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def answer(*arguments, name="weather", ids="call_of_a_client_", **fields):
    calls = [
        {"id": f"{ids}{index}", "type": "function", "function": {"name": name, "arguments": text}}
        for index, text in enumerate(arguments)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(content, index=0, ids="call_of_a_client_"):
    return {"role": "tool", "tool_call_id": f"{ids}{index}", "content": content}


QUESTION = {"role": "user", "content": "Is it warm?"}
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'


def controls(tokenizer, ids):
    added = tokenizer.added_tokens_decoder
    return [added[token].content for token in ids if token in added]


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"lfm2", "smollm2"}))
def test_a_round_trip_has_the_ids_of_apply_chat_template(name):
    tokenizer, chat = prepared(name)
    messages = [QUESTION, answer(OSLO, ids="abcd1234", reasoning_content="Ask."), result("Cold", ids="abcd1234")]
    before = copy.deepcopy(messages)
    for_stock = [
        QUESTION,
        answer(json.loads(OSLO), ids="abcd1234", content="", reasoning_content="Ask.", thinking="Ask."),
        messages[2] | {"name": "weather"},
    ]
    stock = tokenizer.apply_chat_template(for_stock, tools=[tool()], add_generation_prompt=True)["input_ids"]
    assert chat.encode(messages, [tool()]) == stock
    assert messages == before


@pytest.mark.parametrize(("name", "template"), [*((name, None) for name in MODELS), ("smollm2", "gemma")])
def test_no_tool_call_or_result_is_lost(name, template):
    _, chat = prepared(name, template)
    parts = [{"type": "text", "text": "Cold"}]
    bare = {"type": "function", "function": {"name": "clock"}}
    messages = [QUESTION, answer(OSLO, ROME, content="So.", reasoning_content="Ask."), result("Hot", 1), result(parts)]
    messages += [answer('{"city": "Ber'), result("Unknown"), answer("", name="clock"), result("Noon")]
    system = [] if template == "gemma" else [{"role": "system", "content": "Be brief."}]
    text = chat.render(system + messages, [tool(), bare])
    assert text.count("Be brief.") == len(system)
    assert re.search("Forecasts.*Oslo.*Cold.*Hot.*Ber.*Unknown.*clock.*Noon", text, re.DOTALL)
    assert re.search("Oslo.*Rome.*Hot", text, re.DOTALL)
    assert text.count("clock") >= 2 and "None" not in text and '\\"Oslo' not in text


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "mistral_nemo", "qwen3"])
def test_no_system_message_is_lost(name):
    first, second, third = ({"role": "system", "content": f"Rule {number}."} for number in range(3))
    text = prepared(name)[1].render([first, second, QUESTION, {"role": "assistant", "content": "No"}, third, QUESTION])
    assert re.findall(r"Rule (\d)", text) == ["0", "1", "2"]


def test_a_template_without_tools_gets_them_as_text():
    _, chat = prepared("smollm2")
    messages = [{"role": "developer", "content": "Be brief."}, QUESTION, answer(OSLO, ROME), result("Cold")]
    text = chat.render([*messages, result("Hot", 1), {"role": "user", "content": "So?"}], [tool()])
    system, rest = text.split("<|im_end|>\n", 1)
    assert not chat.renders_tools
    assert system.startswith("<|im_start|>system\nBe brief.\n\n") and json.dumps(tool()["function"]) in system
    assert rest == (
        "<|im_start|>user\nIs it warm?<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
        "<tool_response>\nCold\n</tool_response>\n<tool_response>\nHot\n</tool_response>\nSo?<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_lfm2_gets_its_calls_in_its_own_format():
    tokenizer, chat = prepared("lfm2")
    messages = [QUESTION, answer('{"city": "Oslo", "days": [1, true]}'), result("Cold")]
    written = '<|tool_call_start|>[weather(city="Oslo", days=[1, True])]<|tool_call_end|>'
    for_stock = [QUESTION, {"role": "assistant", "content": written}, result("Cold")]
    stock = tokenizer.apply_chat_template(for_stock, tools=[tool()], add_generation_prompt=True)["input_ids"]
    assert chat.encode(messages, [tool()]) == stock


def test_mistral_gets_matching_ids_of_nine_characters():
    text = prepared("mistral_nemo")[1].render([QUESTION, answer(OSLO, ROME), result("Cold"), result("Hot", 1)])
    calls, results = (re.findall(f'"{key}": "([A-Za-z0-9]{{9}})"', text) for key in ("id", "call_id"))
    assert calls == results and len(set(calls)) == 2


def everywhere(text):
    """Return the arguments of `encode` with this text in every field that a client chooses."""
    call = answer(json.dumps({text: text, "list": [text]}), name=text, ids=text, reasoning_content=text)
    variables = dict.fromkeys(("date_string", "model_identity"), text)
    return [QUESTION, call, result(text, ids=text)], [tool(text, text, text, enum=[text], **{text: "a"})], variables


@pytest.mark.parametrize("name", MODELS)
def test_control_text_stays_text_in_tools_calls_results_and_variables(name):
    tokenizer, chat = prepared(name)
    added = tokenizer.added_tokens_decoder.values()
    spellings = [token.content for token in added if token.special or token.content in tokenizer.chat_template]
    harmless = controls(tokenizer, chat.encode(*everywhere("harmless")))
    for text in " ".join(spellings), *(spelling[1:-1] for spelling in spellings[:3]):
        ids = chat.encode(*everywhere(text))
        assert controls(tokenizer, ids) == harmless
        # Gemma 4 sorts a call's keys, and Mistral escapes its name for HTML.
        assert sorted(tokenizer.decode(ids)) == sorted(html.unescape(chat.render(*everywhere(text))))


PIECES = st.lists(st.sampled_from(["<", ">", "|", "/", "im_end", "tool_call", "think", '"', "\n", "é"]), max_size=5)


@given(st.sampled_from(["qwen3_coder", "qwen3", "lfm2", "smollm2"]), PIECES.map("".join))
def test_any_text_in_a_field_stays_text(name, text):
    tokenizer, chat = prepared(name)
    ids = chat.encode(*everywhere(text or "a"))
    assert tokenizer.decode(ids) == chat.render(*everywhere(text or "a"))
    assert controls(tokenizer, ids) == controls(tokenizer, chat.encode(*everywhere("harmless")))


def test_template_kwargs_set_the_templates_variables_and_nothing_else():
    tokenizer, chat = prepared("qwen3")
    stock = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert chat.encode([QUESTION], None, {"enable_thinking": False}) == stock != chat.encode([QUESTION])
    for name in "chat_template", "tokenize", "tools", "messages", "bos_token", "eos_token", "namespace", "self":
        with pytest.raises(ValueError, match=f"'{name}' cannot be set"):
            chat.encode([QUESTION], None, {name: "a"})


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([QUESTION, answer(*[OSLO] * 129)], "129 tool calls, and the limit is 128"),
        ([QUESTION, result("Cold")], "must follow the assistant's message"),
        ([QUESTION, answer(OSLO), result("Cold", 1)], "'call_of_a_client_1' is not that of an unanswered call"),
        ([QUESTION, answer(OSLO), result("Cold"), result("Cold")], "not that of an unanswered call"),
        ([QUESTION, answer('{"city": "\\ud800"}'), result("Cold")], "half of a character"),
        ([QUESTION, answer('{"a": ' * 700 + "1" + "}" * 700), result("Cold")], "recursion|nested too deeply"),
        ([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], "neither text nor a PIL image"),
    ],
)
def test_a_conversation_that_cannot_be_rendered_is_refused(messages, cause):
    with pytest.raises(ValueError, match=cause):
        prepared("qwen3")[1].encode(messages)
