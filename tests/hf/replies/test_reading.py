"""Replies are read token by token: what real templates render, what models write otherwise, and nonsense."""

import json
import random

import pytest
import torch
from openai.types.chat import ChatCompletionMessage
from openai.types.chat.chat_completion_chunk import ChoiceDelta

from inference.hf.detokenize import TextStream
from inference.hf.replies import ReplyFormat, join_deltas, parse_reply

from .. import real_templates
from .common import FORMATS, QUESTION, Model, calls_of, model, tool

TYPES = {"text": "string", "digits": "string", "count": "integer", "ratio": "number", "sure": "boolean"}
TYPES |= {"none": ["string", "null"], "nested": "object"}
TOOLS = [tool("f", {key: {"type": kind} for key, kind in TYPES.items()}), tool("get-time.now")]
ARGUMENTS = {
    "text": ' é😀 "it\'s" \\n\n} ] ) a=True, b:None </tool_call> <think> <tool_call|> [TOOL_CALLS] <|tool_call_end|> ',
    "digits": "75001",
    "count": -3,
    "ratio": 1.5e-07,
    "sure": True,
    "none": None,
    "nested": {"k k": ["x", False, {}, []]},
}
CALLS = [("f", ARGUMENTS), ("get-time.now", {})]
RENDERS_CALLS = [name for name in real_templates.MODELS if name not in ("lfm2", "glm4moe", "smollm2", "gemma4_v10")]
REASONS = ["qwen3", "qwen3_5_think", "mistral_medium_3_5", "gemma4", "gptoss", "lfm2_2_5_v3"]


def hermes(name="f", arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("name", RENDERS_CALLS)
def test_what_the_template_renders_is_read_back(name):
    subject = model(name)
    calls = CALLS[:1] if name.startswith(("llama", "gptoss")) else CALLS
    content = None if name.startswith(("llama", "gptoss", "mistral_7b", "mistral_nemo")) else "Let me\n\nsee."
    deltas = subject.deltas(subject.written(calls, content or "", "Well,\n<b> then."), tools=TOOLS)
    message = join_deltas(deltas)
    assert (calls_of(message), message["content"]) == (calls, content)
    assert message.get("reasoning_content") == ("Well,\n<b> then." if name in REASONS else None)
    ChatCompletionMessage.model_validate(message, strict=True)
    for delta in deltas:
        ChoiceDelta.model_validate(delta.as_openai(), strict=True)

    ids = [call["id"] for call in message["tool_calls"]]
    assert len(set(ids)) == len(ids)
    for call in message["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    results = [{"role": "tool", "tool_call_id": call_id, "content": "1"} for call_id in ids]
    assert subject.render([*QUESTION, message | {"content": ""}, *results])


@pytest.mark.parametrize("name", [name for name in REASONS if name != "gemma4"])
def test_reasoning_is_set_apart_without_tools(name):
    subject, answer = model(name), '{"a": "<think> and </think>"}'
    deltas = subject.deltas(subject.written(content=answer, reasoning="Hm, é."))
    assert join_deltas(deltas) == {"role": "assistant", "content": answer, "reasoning_content": "Hm, é."}
    assert max(len(delta.reasoning) for delta in deltas) <= 2


def test_the_prompt_opens_or_closes_the_reasoning():
    subject = model("gemma4_v10")
    result = {"role": "tool", "tool_call_id": "a", "content": "1"}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {}}}]}
    opened = subject.render([*QUESTION, call, result], add_generation_prompt=True, enable_thinking=True)
    assert subject.read("Hm.<channel|>Yes.", prompt=opened)["reasoning_content"] == "Hm."
    assert subject.read("Hm", prompt=opened) == {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    assert subject.read("Yes.") == {"role": "assistant", "content": "Yes."}


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        ("qwen3", '<tool_call>{"arguments":{"a":"x\ny"},"name":"f"}</tool_call>\n', {"a": "x\ny"}),
        ("qwen3", hermes(arguments='"{\\"a\\": 1}"'), {"a": 1}),
        ("smollm2", '\n<tool_call>\n{"name": "f"}', {}),
        ("qwen3_coder", "<tool_call><function=f><parameter=count>1</parameter>\n</function></tool_call>", {"count": 1}),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=count>\nten\n</parameter>\n</function>",
            {"count": "ten"},
        ),
        ("llama3_2", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}', {"a": 1}),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS] {"a": 1}', {"a": 1}),
        ("gemma4", '<|tool_call>call:f{ a: [1, null], "b": <|"|><|"|> }<tool_call|>', {"a": [1, None], "b": ""}),
        ("lfm2", """<|tool_call_start|>[f(a="it\\'s")]""", {"a": "it's"}),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}', {"a": 1}),
        (
            "lfm2",
            """<|tool_call_start|>[f(a = "x", b={'c': [None, '\\xe9\\d']})]<|tool_call_end|>""",
            {"a": "x", "b": {"c": [None, "é\\d"]}},
        ),
    ],
)
def test_other_spellings_of_a_call(name, reply, arguments):
    message = model(name).read(reply, tools=TOOLS)
    assert (calls_of(message), message["content"]) == ([("f", arguments)], None)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", f" Text.\n{hermes('unknown')}\nMore. "),
        ("qwen3", hermes(arguments='{"a": 1')),
        ("qwen3", hermes(arguments="[1]")),
        ("qwen3", hermes(arguments='{"a": NaN}')),
        ("qwen3", hermes(arguments='{"a": "\\ud800"}')),
        ("qwen3", hermes(arguments='{"a": ' + "[" * 20_000 + "]" * 20_000 + "}")),
        ("qwen3", '<tool_call>{"name": ["f"]}</tool_call>'),
        ("smollm2", "Write <tool_call> and </tool_call>, not <tool_"),
        ("qwen3_coder", "<tool_call>\n<function=f>\ntext\n</function>\n</tool_call>"),
        ("llama3_1", '{"name": "f", "age": 3}'),
        ("llama3_1", "<|python_tag|>print(1)"),
        ("llama3_1", 'As in {"name": "f", "parameters": {}}'),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "f", "arguments": {}}, {"name": "g", "arguments": {}}]'),
        ("mistral_nemo", "[TOOL_CALLS][]"),
        ("mistral_medium_3_5", "[TOOL_CALLS]f[ARGS]{a}"),
        ("gemma4", "<|tool_call>call:f{a:word}<tool_call|>"),
        ("gptoss", "<|channel|>analysis to=python<|message|>print(1)"),
        ("lfm2", "<|tool_call_start|>[f(1)]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[f(a=open('x'))]<|tool_call_end|>"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_not_a_call_is_content(name, reply):
    assert model(name).read(reply, tools=TOOLS) == {"role": "assistant", "content": reply}


def test_calls_after_a_malformed_one_are_read():
    broken = hermes(arguments="{")
    message = model("qwen3").read(f"{broken}\n{hermes()}\nDone.", tools=TOOLS)
    assert calls_of(message) == [("f", {})]
    assert message["content"] == f"{broken}\n\nDone."


@pytest.mark.parametrize("name", FORMATS[:-1])
def test_a_call_that_is_cut_off_is_content(name):
    subject = model(name)
    tokens = subject.written([("f", {"text": "a b", "count": 12})], reasoning=None if name == "gptoss" else "Hm.")
    openings = subject.encode("<tool_call>[TOOL_CALLS]<|tool_call><|tool_call_start|>")
    start = next((at for at, token in enumerate(tokens) if token >= 256 and token in openings), 0)
    for end in range(start + 4, len(tokens)):
        message = subject.read(tokens[:end], tools=TOOLS)
        if "tool_calls" in message:
            assert calls_of(message) == [("f", {"text": "a b", "count": 12})] and end >= len(tokens) - 2
        else:
            assert message["content"] == subject.tokenizer.decode(tokens[start:end])


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_nemo", "mistral_medium_3_5", "gptoss"])
def test_constrained_json_arguments_come_in_pieces(name):
    subject = model(name)
    tokens = subject.written([("f", {"text": 'a"}'})])
    first, *rest = (
        piece for delta in subject.deltas(tokens, tools=TOOLS, tool_choice="required") for piece in delta.tool_calls
    )
    assert first.id and first.name == "f" and not any(piece.id or piece.name for piece in rest)
    assert len(rest) > 10 and "".join(piece.arguments for piece in (first, *rest)) == '{"text": "a\\"}"}'


def test_without_tools_nothing_is_a_call():
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert model("qwen3").read(hermes(), **options) == {"role": "assistant", "content": hermes()}


def test_text_that_spells_a_control_token_stays_text():
    subject, text = model("mistral_medium_3_5"), "[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}"
    spelled = [token for character in text for token in subject.encode(character)]
    assert subject.read(spelled, tools=TOOLS) == {"role": "assistant", "content": text}


def test_a_call_inside_a_json_answer_stays_text():
    answer = json.dumps({"a": "<tool_call><function=f></function></tool_call>"})
    assert model("qwen3_coder").read(answer, tools=TOOLS, schema={}) == {"role": "assistant", "content": answer}


def test_a_stop_string_ends_the_reply_anywhere():
    subject = model("qwen3")
    assert subject.read("<think>a END b</think>c", stops=["END"])["reasoning_content"] == "a"
    message = subject.read(hermes() * 2, tools=TOOLS, stops=["</tool_call>"])
    assert (calls_of(message), message["content"]) == ([("f", {})], None)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1", "mistral_medium_3_5", "lfm2"])
def test_plain_text_is_that_of_a_text_stream(name):
    subject, rng = model(name), random.Random(0)
    choices = [*range(256), *subject.encode(" \n<[") * 20, subject.tokenizer.eos_token_id]
    for _ in range(50):
        tokens, text = rng.choices(choices, k=rng.randrange(12)), TextStream(subject.vocabulary, ["<\n"])
        expected = "".join(text.add(token, token is None) for token in [*tokens, None] if not text.stopped)
        for tools in ((), TOOLS):
            assert subject.read(tokens, stops=["<\n"], tools=tools)["content"] == expected


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_replies_are_read_without_an_error(name):
    subject, rng = model(name), random.Random(0)
    tokens = (
        subject.encode(hermes()) if name == "smollm2" else subject.written([("f", {"nested": {"a": ["b"]}})], "", "Hm")
    )
    for _ in range(150):
        damaged = list(tokens)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randrange(3)] = rng.choices(
                [*tokens, *range(256, len(subject.tokenizer)), 200], k=rng.randrange(3)
            )
        message = subject.read(damaged, tools=TOOLS)
        json.dumps(message, ensure_ascii=False).encode()
        assert all(called == "f" and isinstance(arguments, dict) for called, arguments in calls_of(message))


def test_the_format_follows_the_template_and_not_the_tokenizer():
    tokenizer = real_templates.tokenizer("qwen3")
    assert ReplyFormat(tokenizer).supports_tools
    unknown = ReplyFormat(tokenizer, real_templates.template("glm4moe"))
    assert not unknown.supports_tools
    with pytest.raises(ValueError, match="not supported"):
        unknown.grammar([], tools=TOOLS)
    spelled = {
        name: set(model(name).tokenizer.convert_ids_to_tokens(list(model(name).format.stop_token_ids)))
        for name in FORMATS
    }
    assert spelled["llama3_1"] == {"<|eom_id|>", "<|eot_id|>"} and spelled["gptoss"] == {"<|call|>", "<|return|>"}
    assert spelled["gemma4"] == {"<|tool_response>", "<turn|>"} and not spelled["qwen3"]


@pytest.fixture(scope="module")
def glm():
    tokenizer = real_templates.tokenizer("glm4moe")
    call = {"open_pattern": r"<tool_call>(?P<name>[^<\s]+)\s", "close": "</tool_call>", "repeats": True}
    call |= {
        "content": "xml-inline",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    call["content_args"] = {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"}
    fields = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "tool_calls": call, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    return Model(tokenizer)


def test_a_response_template_reads_another_format(glm):
    calls = [("f", {"digits": "1", "count": 2}), ("get-time.now", {})]
    tokens = glm.written(calls, "So.", "Hm.")
    message = glm.read(tokens, tools=TOOLS)
    assert (calls_of(message), message["content"], message["reasoning_content"]) == (calls, "So.", "Hm.")
    with pytest.raises(ValueError, match="cannot be constrained"):
        glm.format.grammar(glm.prompt, tools=TOOLS, tool_choice="required")


def test_a_response_template_loses_no_text(glm):
    unknown = "So. <tool_call>g\n<arg_key>a</arg_key><arg_value>1</arg_value></tool_call> Done."
    assert glm.read(unknown, tools=TOOLS) == {"role": "assistant", "content": unknown}
    cut = "So. <tool_call>f\n<arg_key>a</arg_key><arg_value>1"
    *tokens, last = glm.encode(cut)
    stream = glm.format.stream(glm.vocabulary, glm.prompt, tools=TOOLS)
    deltas = [*(stream.add(token, False) for token in tokens), stream.add(last, True)]
    assert join_deltas(deltas) == {"role": "assistant", "content": cut}


def test_parse_reply_takes_a_padded_row_of_generate():
    subject = model("gptoss")
    row = torch.tensor([*subject.written(CALLS[1:], reasoning="Hm."), *subject.encode("<|call|>pad")])
    message = parse_reply(subject.tokenizer, torch.tensor(subject.prompt), row, [tool("get-time.now", strict=True)])
    assert (calls_of(message), message["content"], message["reasoning_content"]) == (CALLS[1:], None, "Hm.")


def test_parse_reply_takes_functions_as_tools():
    def f(digits: str, count: int | None = None):
        """Do it.

        Args:
            digits: Some digits.
            count: How many.
        """

    subject, calls = model("qwen3_coder"), [("f", {"digits": "12", "count": None})]
    assert calls_of(parse_reply(subject.tokenizer, subject.prompt, subject.written(calls), [f])) == calls
    with pytest.raises(ValueError, match="not a batch"):
        parse_reply(subject.tokenizer, torch.tensor([subject.prompt]), [])
