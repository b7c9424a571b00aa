"""Speculative decoding changes how many steps a request takes, and nothing else."""

import copy

import pytest
import torch
import transformers

from inference import init_inference
from inference.engine.draft_costs import DraftCosts
from inference.engine.request import DraftToken, Prompt, SamplingParams, Sequence
from inference.engine.runner import Runner
from inference.engine.speculative import NgramDrafter

from .. import tiny
from ..cli import saved
from .compare import CACHE, assert_same, cache_of, ids
from .test_generate import SCORES, Collector, in_loop


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    monkeypatch.setattr(Runner, "_row_cost", lambda runner: 0.05)
    monkeypatch.setattr(DraftCosts, "pass_cost", lambda costs, rows: 0.05)


def force_drafts(tokens, monkeypatch):
    """Make the n-gram drafter always propose the continuation of these tokens."""
    guesses = [DraftToken(token, 1.0) for token in tokens]
    monkeypatch.setattr(
        NgramDrafter, "propose", lambda self, sequence, max_tokens: guesses[len(sequence.tokens) :][:max_tokens]
    )


def generate_and_count_steps(engine, *args, **kwargs):
    before = engine._runner.decode_steps
    with in_loop("ours", engine.module):
        return engine.generate(*args, **kwargs), engine._runner.decode_steps - before


@pytest.mark.parametrize("family", ["gpt2", "llama", "lfm2", "mistral"])  # The last has a window of 4.
def test_a_request_ends_inside_a_draft_where_it_would_without(family, device, monkeypatch, subtests):
    stock, engine = tiny.pair(family, device, eos_token_id=None)
    prompt, tokenizer = torch.tensor([[41, 33, 86, 14, 7]]), saved.tokenizer()
    varied = {"no_repeat_ngram_size": 1}
    for name, options in {
        "end token": lambda greedy: {"eos_token_id": greedy[8]},
        "end token, from logits": lambda greedy: {"eos_token_id": greedy[8], **varied},
        "length": lambda greedy: {"max_new_tokens": 4},
        "stop string": lambda greedy: {
            "stop_strings": tokenizer.decode(greedy[8:10]),
            "tokenizer": tokenizer,
            **varied,
        },
        "minimum length": lambda greedy: {"eos_token_id": [greedy[6], greedy[11]], "min_new_tokens": 4},
        "penalty": lambda greedy: {"repetition_penalty": 1.6, **SCORES},
        "cache": lambda greedy: {"eos_token_id": greedy[9], "return_dict_in_generate": True},
    }.items():
        with subtests.test(name):
            rules = {key: value for key, value in options([3] * 20).items() if key in (*varied, "repetition_penalty")}
            greedy = stock.generate(prompt, max_new_tokens=30, **rules)[0].tolist()
            request, streamers = {"max_new_tokens": 20} | options(greedy), (Collector(), Collector())
            expected = stock.generate(prompt, **request, streamer=streamers[0])
            tokens = getattr(expected, "sequences", expected)[0].tolist()
            force_drafts(tokens + greedy[len(tokens) :], monkeypatch)
            for streamer in None, streamers[1]:
                result, steps = generate_and_count_steps(engine, prompt, **request, streamer=streamer)
                assert_same(result, expected)
                assert steps <= 1 + len(streamers[0].seen) // 2
            assert streamers[0].seen == streamers[1].seen
            if name == "cache":
                assert_same(cache_of(result).layers[1].keys[:, :, -3:], cache_of(expected).layers[1].keys[:, :, -3:])


def test_a_draft_stops_at_the_end_of_the_position_table(device, monkeypatch):
    stock, engine = tiny.pair("gpt2", device, eos_token_id=None)
    prompt = ids(1, 58)
    expected = stock.generate(prompt, max_new_tokens=7)
    force_drafts(expected[0].tolist() + [5] * 20, monkeypatch)
    criteria = [lambda tokens, scores: torch.tensor([tokens.shape[1] > 64])]
    assert_same(engine.generate(prompt, max_new_tokens=30, stopping_criteria=criteria), expected)
    with pytest.raises(ValueError, match="position is out of range: 64"):
        engine.generate(prompt, max_new_tokens=30)


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_k": 4, "repetition_penalty": 1.2}], ids=str)
def test_a_seed_samples_the_same_tokens_with_any_drafts(options, device, monkeypatch):
    """Equal tokens imply the plain sampler's distribution, which is tested against stock's."""
    stock = tiny.model("llama", eos_token_id=None)
    plain, drafting = (init_inference(copy.deepcopy(stock), speculate=speculate) for speculate in (False, True))
    prompt, request = ids(1, 4), options | {"do_sample": True, "max_new_tokens": 40}
    for seed in range(4):
        torch.manual_seed(seed)
        expected, plain_steps = generate_and_count_steps(plain, prompt, **request)
        force_drafts([3 if at % 5 == seed else token for at, token in enumerate(expected[0].tolist())], monkeypatch)
        for engine, more in (drafting, {}), (plain, {"assistant_model": drafting}):
            torch.manual_seed(seed)
            result, steps = generate_and_count_steps(engine, prompt, **request, **more)
            assert_same(result, expected)
            assert steps < plain_steps == 40


@pytest.mark.parametrize("family", ["llama", "lfm2", "mistral"])
def test_an_int4_copy_as_assistant_saves_steps_and_changes_no_token(family, device):
    stock, engine = tiny.pair(family, device, eos_token_id=None, max_position_embeddings=256)
    assistant, prompt = init_inference(copy.deepcopy(stock), dtype="int4"), ids(1, 50)
    result, steps = generate_and_count_steps(engine, prompt, max_new_tokens=100, assistant_model=assistant)
    assert_same(result, stock.generate(prompt, max_new_tokens=100))
    assert steps < 80


def test_an_assistant_with_fewer_positions_stops_drafting():
    stock, engine = tiny.pair("gpt2", eos_token_id=None)
    assistant, prompt = tiny.pair("gpt2", max_position_embeddings=16)[1], ids(1, 10)
    result, _ = generate_and_count_steps(engine, prompt, max_new_tokens=20, assistant_model=assistant)
    assert_same(result, stock.generate(prompt, max_new_tokens=20))


def test_drafts_leave_a_callers_cache_as_plain_decoding_does(monkeypatch):
    stock, engine = tiny.pair("llama", eos_token_id=None)
    prompt, caches = ids(1, 6), (transformers.DynamicCache(), transformers.DynamicCache())
    force_drafts([*stock.generate(prompt, max_new_tokens=3)[0].tolist(), 7, 7, 7, 7, 7], monkeypatch)
    assert_same(
        *(
            model.generate(prompt, max_new_tokens=9, **{CACHE: c})
            for model, c in zip((engine, stock), caches, strict=True)
        )
    )
    assert_same(*(cache.layers[1].values for cache in caches))


def relative_time(prompt, answer, row_cost):
    """Return the time that n-gram drafting takes for this answer, relative to plain decoding, at this cost a row."""
    sequence, lookup, costs, seconds = (
        Sequence(Prompt(prompt), SamplingParams(len(answer))),
        NgramDrafter(),
        DraftCosts(None),
        0,
    )
    while not sequence.finish_reason:
        draft = lookup.propose(sequence, 15)
        draft = draft[: costs.best_choice(1, [token.accept_prob for token in draft]).num_tokens]
        costs.record(1 + len(draft), step := 1 + row_cost * len(draft))
        seconds += step
        for drafted in [token.token_id for token in draft] + [None]:
            sequence.append(answer[sequence.num_generated])
            if sequence.finish_reason or sequence.tokens[-1] != drafted:
                break
    return seconds / len(answer)


def test_lookup_follows_a_copy_through_its_edits_as_far_as_rows_are_cheap():
    text = [1_200_000 + offset for offset in range(2000)]  # Past Unicode's last character.
    edited = [7 if at % 25 == 24 else token for at, token in enumerate(text)]
    assert relative_time(text, edited, 0.1) < 0.35
    assert relative_time(text, edited, 1.0) < 1.05


@pytest.mark.parametrize("row_cost", [0.1, 1.0])
def test_lookup_backs_off_where_matches_predict_nothing(row_cost):
    noise = torch.randint(30, (1000,)).tolist()
    assert relative_time(noise[:500], noise[500:], row_cost) < 1.02


def test_a_draft_length_with_an_outlier_timing_is_tried_again():
    costs = DraftCosts(None)
    for rows, seconds in [(1, 1.0), (2, 5.0)] * 2:
        costs.record(rows, seconds)
    choices = []
    for _ in range(600):
        choices.append(costs.best_choice(1, [0.9]).num_tokens)
        costs.record(1 + choices[-1], 1.0)
    assert (choices[0], choices[-1]) == (0, 1)
