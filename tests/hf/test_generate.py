import copy
from contextlib import ExitStack, contextmanager

import pytest
import torch
import transformers

from inference import init_inference
from inference.engine.shared import RequestHandle
from inference.hf.patching.task import TaskForward

from .. import tiny
from ..families.variants import longrope
from .compare import CACHE, DECODERS, assert_same, cache_of, ids


class FavourOdd(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores + (torch.arange(scores.shape[1]) + input_ids[:, -1:]) % 2


class StopAtMultiple(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 5 == 0


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


ENDS = {"eos_token_id": list(range(10, 20))}
SCORES = {"return_dict_in_generate": True, "output_scores": True}
OUR_LOOP = {
    "greedy": {},
    "end tokens": ENDS,
    "minimum length": ENDS | {"min_new_tokens": 6},
    "no cache": {"use_cache": False},
    "penalties": ENDS | {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    "processor": {"logits_processor": [FavourOdd()]},
    "forced end": {"forced_eos_token_id": 2, "bad_words_ids": [[5], [7, 8]]},
    "criterion": {"stopping_criteria": [StopAtMultiple()]},
    "criterion and no end token": {"stopping_criteria": [StopAtMultiple()], "eos_token_id": None},
    "scores": ENDS | SCORES | {"output_logits": True, "repetition_penalty": 1.3},
    "sampling from one token": SCORES | {"do_sample": True, "top_k": 1, "temperature": 0.7, "num_return_sequences": 2},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
    "beams": SCORES | {"num_beams": 3, "num_return_sequences": 2},
    "beams and no cache": {"num_beams": 2, "use_cache": False},
}
STOCK_LOOP = {
    "positions that repeat": {"position_ids": torch.arange(9).expand(3, -1) // 2},
    "token types": {"token_type_ids": torch.ones(3, 9, dtype=torch.long)},
}


def count_stock_loops(monkeypatch):
    """Return a list that gains an entry whenever transformers' own loop calls one of our forwards."""
    calls, call = [], TaskForward._call
    monkeypatch.setattr(TaskForward, "_call", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
    return calls


@contextmanager
def in_loop(which, model):
    """Assert that `generate` runs in "ours" or in the "stock" loop. For "stock", a hook on the model forces it."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as hooks:
        calls = count_stock_loops(patch)
        if which == "stock":
            hooks.enter_context(model.register_forward_hook(lambda *args: None))
        yield
    assert bool(calls) == (which == "stock")


@pytest.mark.parametrize("family", DECODERS)
def test_requests_match_stock(family, device, monkeypatch, subtests):
    stock, engine = tiny.pair(family, device)
    calls = count_stock_loops(monkeypatch)
    for name, options in (OUR_LOOP | STOCK_LOOP).items():
        if name == "token types" and family != "gpt2":
            continue
        with subtests.test(name):
            calls.clear()
            request = tiny.padded([2, 5, 9], "left") | options | {"max_new_tokens": 12}
            assert_same(engine.generate(**request), stock.generate(**request))
            assert bool(calls) == (name in STOCK_LOOP)


@pytest.mark.parametrize("family", DECODERS)
def test_single_prompt_modes_match_stock(family, device, subtests):
    stock, engine = tiny.pair(family, device)
    small, fast_small = tiny.pair(family, device, num_hidden_layers=1)
    prompt = ids(1, 4).repeat(1, 3)
    for name, ours, theirs in [
        ("prompt lookup", {"prompt_lookup_num_tokens": 3}, None),
        ("stock assistant", {"assistant_model": small}, None),
        ("converted assistant", {"assistant_model": fast_small.module}, {"assistant_model": small}),
        ("engine as assistant", {"assistant_model": fast_small}, {"assistant_model": small}),
        ("guidance", {"guidance_scale": 2.0}, None),
        ("chunked prefill", {"prefill_chunk_size": 5}, None),
        ("states", {"output_hidden_states": True, "output_attentions": True}, None),
    ]:
        with subtests.test(name):
            request = SCORES | {"max_new_tokens": 8}
            assert_same(engine.generate(prompt, **request | ours), stock.generate(prompt, **request | (theirs or ours)))


@pytest.mark.parametrize("family", DECODERS)
def test_empty_embedded_and_oddly_masked_prompts_match_stock(family, device):
    stock, engine = tiny.pair(family, device)
    holes = tiny.padded([6, 6], "left")
    holes["attention_mask"][0, 2] = 0
    for request in {}, {"inputs_embeds": torch.randn(2, 4, 48)}, holes, tiny.padded([2, 5], "right"):
        assert_same(*(model.generate(**request, max_new_tokens=6) for model in (engine, stock)))


def test_a_streamer_gets_the_same_calls_as_in_stock(device):
    request = tiny.padded([2, 5], "left") | ENDS | {"max_new_tokens": 10}
    streamers = Collector(), Collector()
    for model, streamer in zip(tiny.pair("llama", device), streamers, strict=True):
        model.generate(**request, streamer=streamer)
    assert streamers[0].seen == streamers[1].seen


@pytest.mark.parametrize("family", DECODERS)
def test_chat_reuses_its_cache(family, device, monkeypatch):
    models, turn, results = tiny.pair(family, device), ids(2, 3), []
    calls = count_stock_loops(monkeypatch)
    for model in models:
        batch = tiny.padded([2, 5], "left")
        first = model.generate(**batch, max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True)
        tokens = torch.cat([first.sequences, turn], 1)
        mask = torch.cat([batch["attention_mask"], torch.ones(2, 7, dtype=torch.long)], 1)
        for cache in copy.deepcopy(cache_of(first)), cache_of(first):
            result = model.generate(tokens, attention_mask=mask, max_new_tokens=5, **{CACHE: cache})
            results.append((result, cache.layers[1].keys[:, :, 3:], cache.layers[1].values[:, :, 3:]))
    assert_same(results[2:], results[:2])
    assert not calls


def test_generate_continues_a_cache_that_a_forward_filled(device):
    stock, engine = tiny.pair("llama", device)
    prompt = ids(1, 9)
    expected = stock.generate(prompt, max_new_tokens=6)
    assert_same(engine.generate(prompt, max_new_tokens=6, **{CACHE: cache_of(engine(prompt[:, :5]))}), expected)
    request = {"attention_mask": torch.ones_like(prompt), CACHE: cache_of(engine(prompt[:, :5]))}
    assert_same(engine.generate(prompt[:, 5:], max_new_tokens=6, **request), expected[:, 5:])


def test_the_cache_grows_past_max_out_tokens(device):
    stock = tiny.model("llama")
    engine = init_inference(copy.deepcopy(stock), max_out_tokens=2)
    request = tiny.padded([2, 5], "left") | {"max_new_tokens": 50, "min_new_tokens": 50}
    assert_same(engine.generate(**request), stock.generate(**request))


def test_stock_sampling_gives_the_seeded_stream(device):
    stock = tiny.model("gpt2")
    engine, prompt, results = init_inference(copy.deepcopy(stock), stock_sampling=True), ids(2, 4), []
    for model in stock, engine:
        torch.manual_seed(1)
        results.append(model.generate(prompt, do_sample=True, top_p=0.9, max_new_tokens=12))
    assert_same(*results)


def test_our_sampler_follows_the_seed(device):
    engine, prompt, results = tiny.pair("gpt2", device)[1], ids(2, 4), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        results.append(engine.generate(prompt, do_sample=True, max_new_tokens=12).tolist())
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 8, "temperature": 0.6},
        {"top_k": 0, "top_p": 0.7, "temperature": 1.4},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.15, "min_new_tokens": 1, **ENDS},
        {"top_k": 20, "repetition_penalty": 3.0},
        {"top_k": 30, "typical_p": 0.6},
    ],
    ids=" ".join,
)
def test_our_sampler_draws_from_stocks_distribution(options, device):
    stock, engine = tiny.pair("llama", device)
    prompt, draws = ids(1, 2), 4096
    request = options | {"do_sample": True, "max_new_tokens": 1}
    expected = draws * stock.generate(prompt, **request, **SCORES).scores[0][0].double().softmax(0)
    counts = engine.generate(prompt, **request, num_return_sequences=draws)[:, -1].bincount(minlength=len(expected))
    possible = expected > 0
    assert not counts[~possible].any()
    assert counts[expected > 15].all()
    chi_squared = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert torch.special.gammaincc((possible.sum().double() - 1) / 2, chi_squared / 2) > 1e-4


def test_successive_draws_are_independent(device):
    """Compare the joint distribution of the first two tokens with the stock model's."""
    stock, engine = tiny.pair("llama", device, eos_token_id=None)
    prompt, draws = ids(1, 2), 2048
    first = stock(prompt).logits[0, -1].topk(3)
    second = stock(torch.cat([prompt.repeat(3, 1), first.indices[:, None]], 1)).logits[:, -1].topk(3)
    expected = draws * first.values.softmax(0)[:, None] * second.values.softmax(1)
    pairs = engine.generate(prompt, do_sample=True, top_k=3, max_new_tokens=2, num_return_sequences=draws)[:, 2:]
    counts = ((pairs[:, 0] == first.indices[:, None, None]) & (pairs[:, 1] == second.indices[..., None])).sum(-1)
    assert counts.sum() == draws
    assert ((counts - expected) ** 2 / expected).sum() < 31.8  # Exceeded once in 10,000 with 8 degrees of freedom.


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_cache_past_longropes_switch_matches_stock(family):
    prompt, models = ids(1, 30), tiny.pair(family, **longrope(16))
    request = SCORES | {"max_new_tokens": 4}
    assert_same(
        *(model.generate(prompt, **request, **{CACHE: cache_of(model(prompt[:, :22]))}) for model in models[::-1])
    )


NATIVE = {
    "repetition": {"repetition_penalty": 1.8},
    "reward for repeating": {"repetition_penalty": 0.5},
    "bias": {"sequence_bias": [[[5], 3.0], [[9], -2.0]], "min_new_tokens": 5, "eos_token_id": list(range(5, 40))},
    "bans": {"bad_words_ids": [[token] for token in range(3, 60)], "repetition_penalty": 1.3},
    "suppression": {"suppress_tokens": list(range(0, 101, 2)), "begin_suppress_tokens": list(range(30))},
    "sampling": {"do_sample": True, "top_k": 1, "top_p": 0.9, "temperature": 3.0, "repetition_penalty": 1.5},
}


@pytest.mark.parametrize("name", NATIVE)
def test_penalties_biases_and_bans_run_in_the_native_sampler(name, device, monkeypatch):
    stock, engine = tiny.pair("llama", device)
    request = {"input_ids": ids(3, 9).to(device), "max_new_tokens": 20} | NATIVE[name]
    monkeypatch.setattr(RequestHandle, "next_logits", pytest.fail)
    with in_loop("ours", engine.module):
        assert_same(engine.generate(**request), stock.generate(**request))


@pytest.mark.parametrize("own_processor", [False, True])
def test_the_repetition_penalty_treats_left_padding_as_stock_does(own_processor):
    """A processor that the caller makes counts the padding. Whether `generate`'s own does depends on the release."""
    stock, engine = tiny.pair("llama", eos_token_id=None)
    penalty = {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(50.0)]}
    request = (
        tiny.padded([3, 6], "left")
        | {"max_new_tokens": 1}
        | (penalty if own_processor else {"repetition_penalty": 50.0})
    )
    request["input_ids"][0, :3] = stock.generate(**request)[0, -1]
    assert_same(engine.generate(**request), stock.generate(**request))


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 2, "suppress_tokens": [token for token in range(tiny.VOCABULARY) if token != 2]},
        {"sequence_bias": [[[5], float("inf")]], "repetition_penalty": 0.9},
    ],
    ids=["every token banned", "one token forced"],
)
def test_greedy_decoding_takes_stocks_token_among_infinite_scores(options):
    stock, engine = tiny.pair("llama")
    request = {"input_ids": ids(1, 5), "max_new_tokens": 4} | options
    assert_same(engine.generate(**request), stock.generate(**request))


def test_a_bias_comes_before_the_repetition_penalty_as_in_stock():
    stock, engine = tiny.pair("llama", eos_token_id=None)
    request = {"input_ids": ids(2, 5), "max_new_tokens": 9, "sequence_bias": [[[5], 30.0]], "repetition_penalty": 40.0}
    assert_same(engine.generate(**request), stock.generate(**request))


@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 2}, {"begin_suppress_tokens": [5]}], ids=str)
def test_an_edit_in_place_shows_in_the_output_logits_only_where_it_does_in_stock(options):
    stock, engine = tiny.pair("llama")
    request = {"input_ids": ids(1, 4), "max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    request |= options | {"logits_processor": [lambda tokens, scores: scores.mul_(2)]}
    assert_same(engine.generate(**request), stock.generate(**request))
