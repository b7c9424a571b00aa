"""The real `openai` client, against stock transformers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from inference.layers.transformer import Transformer
from inference.ops.plan.sample_batch import LogitBias

from . import running
from .running import serving, stock_text, tokenizer

RECITED = ":ab😀cSTOPd"


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    with serving(running.save(tmp_path_factory.mktemp("reciter"), running.reciter(RECITED))) as clients:
        yield clients


def test_a_completion_matches_stock(server, stock):
    answer = server.complete("Bread is", max_tokens=20)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (stock_text(stock, "Bread is", 20), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (8, 20, 28)
    assert (answer.model, answer.object) == ("tiny", "text_completion")
    assert server.complete(tokenizer().encode("Bread is")).choices[0].text == stock_text(stock, "Bread is", 16)


def test_a_chat_follows_the_template(server, stock):
    first = server.chat("Hi", max_completion_tokens=9).choices[0].message
    assert (first.role, first.content) == ("assistant", stock_text(stock, "Q:Hi A:", 9))
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Hi"}, first.model_dump(), {"role": "user", "content": parts}]
    second = server.chat("", messages=messages, max_tokens=5).choices[0].message.content
    assert second == stock_text(stock, f"Q:HiQ:{first.content}Q:a\nb A:", 5)


def test_without_a_length_a_chat_runs_to_the_last_position(server):
    assert server.chat("x" * 200, extra_body={"ignore_eos": True}).usage.total_tokens == 256


def test_streams_join_to_the_whole_text(server):
    options = {"max_tokens": 60, "temperature": 1, "seed": 3, "n": 3}
    unstreamed = server.chat("Hi", **options)
    *chunks, last = server.chat("Hi", **options, stream=True, stream_options={"include_usage": True})
    for choice in unstreamed.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage) == ([], unstreamed.usage)
    assert len({choice.message.content for choice in unstreamed.choices}) == 3


def test_equal_prompts_without_a_seed_get_different_samples(server):
    assert len({choice.text for choice in server.complete(["same"] * 4, temperature=1).choices}) == 4


def test_choices_share_their_prompt_and_their_logit_bias(server, monkeypatch):
    counts, load, uploads = [], Transformer.load, set()
    monkeypatch.setattr(Transformer, "load", lambda *a, **k: counts.append(len(a[2])) or load(*a, **k))
    tensors = LogitBias.tensors
    monkeypatch.setattr(LogitBias, "tensors", lambda *args: uploads.add((found := tensors(*args))[0]) or found)
    prompt = [40 + at % 23 for at in range(100)]
    answer = server.complete(prompt, n=4, max_tokens=1, temperature=1, logit_bias={"50": 100})
    assert [choice.text for choice in answer.choices] == [tokenizer().decode([50])] * 4
    assert sum(counts) == 99 + 4 and len(uploads) == 1


def test_only_the_same_seed_repeats_a_sample(server):
    texts = [server.complete("Hi", temperature=1, seed=seed).choices[0].text for seed in (1, 1, -2, None, None)]
    assert texts[0] == texts[1] and len(set(texts)) == 4


def test_samples_follow_stocks_distribution(server, stock):
    top = (stock(torch.tensor([tokenizer().encode("Hi")])).logits[0, -1] / 0.5).topk(4)
    options = {
        "max_tokens": 1,
        "n": 128,
        "temperature": 0.5,
        "logprobs": 0,
        "extra_body": {"top_k": 4, "ignore_eos": True},
    }
    answers = [server.complete("Hi", seed=seed, **options) for seed in range(8)]
    drawn = Counter(choice.logprobs.token_logprobs[0] for answer in answers for choice in answer.choices)
    counts, expected = (
        torch.tensor([drawn[logprob] for logprob in sorted(drawn, reverse=True)]),
        1024 * top.values.softmax(0),
    )
    assert ((counts - expected) ** 2 / expected).sum() < 21.1  # Exceeded once in 10,000 with 3 degrees of freedom.


def test_logprobs_match_stock(server, stock):
    prompt = torch.tensor([tokenizer().encode("Q:Hi A:")])
    result = stock.generate(prompt, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    expected = torch.cat(result.logits).log_softmax(1).topk(3).values
    entries = server.chat("Hi", max_tokens=6, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    torch.testing.assert_close(
        torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries]), expected
    )
    assert all(
        (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        for entry in entries
    )
    streamed = server.chat("Hi", max_tokens=6, logprobs=True, top_logprobs=3, stream=True)
    assert [
        entry for chunk in streamed if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content
    ] == entries
    legacy = server.complete("Q:Hi A:", max_tokens=6, logprobs=1).choices[0].logprobs
    assert legacy.top_logprobs == [{entry.token: entry.logprob} for entry in entries]


def test_penalties_and_biases_follow_their_formulas(server, stock):
    def openai_penalties(tokens, scores):
        counts = tokens[0, 2:].bincount(minlength=scores.shape[1])
        return scores - 0.4 * counts + 1.5 * (counts > 0) + 2 * (torch.arange(len(counts)) == 70)

    answer = server.complete("Hi", max_tokens=30, frequency_penalty=0.4, presence_penalty=-1.5, logit_bias={70: 2})
    assert (
        answer.choices[0].text
        == stock_text(stock, "Hi", 30, logits_processor=[openai_penalties])
        != stock_text(stock, "Hi", 30)
    )
    answer = server.complete("Hi", max_tokens=30, extra_body={"repetition_penalty": 0.6})
    assert answer.choices[0].text == stock_text(stock, "Hi", 30, repetition_penalty=0.6)


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({}, "ab😀cSTOPd", "stop", 13),
        ({"stop": "STOP"}, "ab😀c", "stop", 11),
        ({"stop": ["STOQ", "d!"]}, "ab😀cSTOPd", "stop", 13),
        ({"stop": ["TOP", "😀c"]}, "ab", "stop", 7),
        ({"stop": "STOP", "max_tokens": 9}, "ab😀cST", "length", 9),
        ({"max_tokens": 4}, "ab\ufffd", "length", 4),
    ],
    ids=str,
)
def test_stop_strings_and_characters_may_span_several_tokens(options, text, reason, tokens, reciting):
    unstreamed = reciting.chat("Hi", **options, logprobs=True)
    assert (unstreamed.choices[0].message.content, unstreamed.choices[0].finish_reason) == (text, reason)
    assert unstreamed.usage.completion_tokens == tokens
    assert len(unstreamed.choices[0].logprobs.content) == (4 if "\ufffd" in text else len(text.encode()))
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in reciting.chat("Hi", **options, stream=True)) == text
    )


def test_logprobs_have_the_bytes_of_part_of_a_character(reciting):
    entries = reciting.chat("Hi", logprobs=True).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == RECITED[1:].encode()
    assert [entry.token for entry in entries[1:4]] == ["b", "bytes:\\xf0", "bytes:\\x9f"]


def test_an_answer_of_several_chunks_has_the_streams_logprobs(server):
    options = {"n": 3, "max_tokens": 40, "logprobs": True, "top_logprobs": 20, "temperature": 1, "seed": 1}
    unstreamed, streamed = server.chat("Hi", **options), [[], [], []]
    for chunk in server.chat("Hi", **options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].logprobs.content if chunk.choices[0].logprobs else []
    assert sum(map(len, streamed)) > 60
    for choice, entries in zip(unstreamed.choices, streamed, strict=True):
        assert [entry.token for entry in choice.logprobs.content] == [entry.token for entry in entries]


def test_control_text_is_text_in_a_chat_and_a_token_in_a_completion(server):
    assert server.chat("</s><s>", max_tokens=1).usage.prompt_tokens == len("Q:</s><s> A:")
    assert server.complete("</s><s>", max_tokens=1).usage.prompt_tokens == 2


def test_a_template_gets_names_and_content_parts(tmp_path, stock):
    template = "{% for m in messages %}{{ m.name }}:{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    with serving(running.save(tmp_path, stock, chat_template=template)) as server:
        answer = server.chat("", messages=[{"role": "user", "name": "Ann", "content": "Why?"}], max_tokens=8)
    assert answer.choices[0].message.content == stock_text(stock, "Ann:Why?", 8)


def test_concurrent_clients_and_batched_prompts_match_stock(server, stock):
    prompts = [f"{'shared ' * 5}{'x' * at}" for at in range(16)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: server.complete(prompt).choices[0].text, prompts))
    assert answers == [stock_text(stock, prompt, 16) for prompt in prompts]
    assert [choice.text for choice in server.complete(prompts[:3], n=2).choices] == [
        answers[at // 2] for at in range(6)
    ]


def test_the_models_own_settings_are_the_defaults(tmp_path):
    model = running.reciter(RECITED)
    model.generation_config.update(do_sample=True, temperature=2.0, top_k=1, stop_strings=["c"])
    with serving(running.save(tmp_path, model)) as server:
        assert server.complete("Hi:", temperature=None).choices[0].text == "ab😀"


def test_a_model_that_is_not_fused_is_served(tmp_path):
    config = transformers.MambaConfig(
        vocab_size=running.VOCABULARY, hidden_size=32, num_hidden_layers=2, initializer_range=0.5, eos_token_id=2
    )
    model = transformers.MambaForCausalLM(config).eval()
    with serving(running.save(tmp_path, model)) as server:
        assert server.served.engine.coverage == "linear"
        assert [choice.text for choice in server.complete(["Hi", "Ho"]).choices] == [
            stock_text(model, x, 16) for x in ("Hi", "Ho")
        ]
        assert len({server.complete("Hi", temperature=2, seed=1, logprobs=1).choices[0].text for _ in range(2)}) == 1
        with server.chat("Hi", stream=True, extra_body={"ignore_eos": True}) as endless:
            next(endless), next(endless)


def test_the_model_is_listed(server):
    assert [model.id for model in server.openai.models.list()] == [server.openai.models.retrieve("tiny").id] == ["tiny"]


def test_a_stop_string_may_be_a_special_token(tmp_path):
    with serving(running.save(tmp_path, running.reciter("ab<s>cd"))) as server:
        assert [server.complete("a", stop=stop).choices[0].text for stop in (None, "<s>")] == ["bcd", "b"]


def test_a_family_whose_positions_do_not_start_at_zero_is_served(tmp_path):
    model = running.decoder("opt")
    with serving(running.save(tmp_path, model)) as server:
        assert server.complete("Bread is").choices[0].text == stock_text(model, "Bread is", 16)
        assert server.chat("x" * 240, extra_body={"ignore_eos": True}).usage.total_tokens == 256
