"""Tool calls and reasoning, through the `openai` client."""

import json
from contextlib import contextmanager
from itertools import pairwise
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from inference import init_inference, parse_reply
from inference.hf.generation.structured import GrammarProcessor
from inference.hf.grammar import GrammarCompiler
from inference.hf.replies import ReplyFormat

from ..hf import real_templates
from ..hf.replies.common import QUESTION, calls_of, tool
from . import running


class Trip(pydantic.BaseModel):
    city: Literal["Zürich", "東京"]
    days: int = pydantic.Field(ge=1, le=30)
    by_train: bool


TRIP = openai.pydantic_function_tool(Trip)
TOOLS = [tool("weather", {"city": {"type": "string"}}), tool("now")]
RECITAL = ["Hm, rain?", "</think>", "Let me see.", "<|tool_call_start|>", "[weather(city='Os", "lo'), now()]"]
RECITAL += ["<|tool_call_end|>", "<|im_end|>"]


def decoder(tokenizer):
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    return running.decoder(vocab_size=len(tokenizer), max_position_embeddings=4096, **ids)


@contextmanager
def serving(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with running.serving(folder) as clients:
        yield clients


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """Serve a model that follows the prompt's `<think>` with `RECITAL`, in LFM2's format."""
    tokenizer = real_templates.tokenizer("lfm2_2_5_v3")
    tokenizer.add_tokens([text for text in RECITAL if text[0] != "<"])
    model = decoder(tokenizer)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 0.01
            layer.mlp.down_proj.weight *= 0.01
        for token, following in pairwise(tokenizer.convert_tokens_to_ids(["<think>", *RECITAL])):
            model.lm_head.weight[following] = 5 * model.model.embed_tokens.weight[token]
    with serving(tmp_path_factory.mktemp("reciter"), model, tokenizer) as clients:
        yield clients


def both_ways(clients, **options):
    """Return the choices of a request, after checking that its stream adds up to the same, in the client's shapes."""
    options = {"model": "tiny", "messages": QUESTION, "temperature": 0} | options
    whole = ChatCompletion.model_validate_json(
        clients.http.post("/v1/chat/completions", json=options).text, strict=True
    )
    state = ChatCompletionStreamState()
    for chunk in clients.openai.chat.completions.create(stream=True, **options):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))

    def summary(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        logprobs = [entry.token for entry in choice.logprobs.content] if choice.logprobs else None
        return (
            choice.finish_reason,
            message.content or None,
            getattr(message, "reasoning_content", None),
            calls,
            logprobs,
        )

    assert list(map(summary, whole.choices)) == list(map(summary, state.current_completion_snapshot.choices))
    return whole.choices


def test_reasoning_content_and_parallel_calls_make_a_round_trip(reciter):
    (choice,) = both_ways(reciter, tools=TOOLS, logprobs=True)
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content, message.content) == (
        "tool_calls",
        "Hm, rain?",
        "Let me see.",
    )
    assert calls_of(message.to_dict()) == [("weather", {"city": "Oslo"}), ("now", {})]
    assert [entry.token for entry in choice.logprobs.content] == RECITAL[:-1]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain<|im_end|>"} for call in message.tool_calls]
    assert reciter.chat("", messages=[*QUESTION, message, *results], tools=TOOLS).choices[0].message.tool_calls


def test_a_call_that_is_cut_off_or_names_no_tool_is_content(reciter):
    (cut,), (unknown,) = both_ways(reciter, tools=TOOLS, max_tokens=5), both_ways(reciter, tools=TOOLS[:1])
    assert (cut.finish_reason, cut.message.content, cut.message.tool_calls) == ("length", "".join(RECITAL[2:5]), None)
    assert (unknown.finish_reason, unknown.message.content) == ("stop", "".join(RECITAL[2:-1]))


def test_none_gives_no_call_and_parallel_tool_calls_false_one(reciter):
    (none,) = both_ways(reciter, tools=TOOLS, tool_choice="none", max_tokens=20, logprobs=True)
    assert none.message.tool_calls is None and none.message.content.startswith("Let me see.")
    assert "<|tool_call_start|>" not in [entry.token for entry in none.logprobs.content]
    closes = {str(reciter.served.tokenizer.convert_tokens_to_ids(")")): 20}
    options = {"tools": TOOLS[1:], "parallel_tool_calls": False, "max_tokens": 30, "logit_bias": closes}
    assert calls_of(both_ways(reciter, **options)[0].message.to_dict()) == [("now", {})]


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": tool("other")},
        {"tools": [tool("f", {"a": {"not": {}}}, strict=True)]},
    ],
)
def test_what_cannot_be_enforced_is_a_bad_request(reciter, options):
    with pytest.raises(openai.BadRequestError, match=r"no tools|not in tools|'not' is not supported"):
        reciter.chat("Hi", **options)


SLOW = ["qwen3_coder", "llama3_1", "mistral_nemo", "mistral_medium_3_5", "gemma4_v10", "lfm2"]


@pytest.mark.parametrize("name", ["smollm2", "gptoss", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_required_call_of_a_random_model_is_valid(name, tmp_path):
    tokenizer = real_templates.tokenizer(name)
    ends_reasoning = {
        str(token): 8 for text, token in tokenizer.get_added_vocab().items() if text in ("<|end|>", "[/THINK]")
    }
    options = {"tools": [TRIP], "tool_choice": "required", "parallel_tool_calls": False, "logit_bias": ends_reasoning}
    with serving(tmp_path, decoder(tokenizer), tokenizer) as clients:
        for choice in both_ways(clients, n=3, temperature=1, seed=0, **options):
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            Trip.model_validate_json(choice.message.tool_calls[0].function.arguments, strict=True)

        options |= {"model": "tiny", "temperature": 0}
        with clients.openai.chat.completions.stream(messages=QUESTION, **options) as stream:
            events = [event for event in stream if event.type.startswith("tool_calls.function.arguments")]
        assert isinstance(events[-1].parsed_arguments, Trip)
        assert len(events) > 10 or name in ("qwen3_coder", "gemma4_v10", "lfm2")

        message = stream.get_final_completion().choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Booked."}
        again = clients.openai.chat.completions.parse(messages=[*QUESTION, message, result], **options)
        assert isinstance(again.choices[0].message.tool_calls[0].function.parsed_arguments, Trip)

        (cut,) = both_ways(clients, **options, max_tokens=again.usage.completion_tokens // 2)
        assert cut.finish_reason == "length"


def test_a_required_call_from_python():
    tokenizer = real_templates.tokenizer("qwen3_coder")
    engine, tools = init_inference(decoder(tokenizer)), [dict(TRIP)]
    prompt = tokenizer.apply_chat_template(QUESTION, tools=tools, add_generation_prompt=True)["input_ids"]
    grammar = ReplyFormat(tokenizer).grammar(prompt, tools=tools, tool_choice="required", parallel_tool_calls=False)
    compiled = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id]).compile(grammar)
    output = engine.generate(
        torch.tensor([prompt]), max_new_tokens=300, logits_processor=[GrammarProcessor(compiled.new_mask)]
    )
    ((name, arguments),) = calls_of(parse_reply(tokenizer, prompt, output[0, len(prompt) :], tools))
    assert name == "Trip" and Trip.model_validate_json(json.dumps(arguments), strict=True)
