"""Prefix caching: a prompt that starts like an earlier one runs only its new tokens, with the same result."""

import copy

import pytest
import torch

from inference import init_inference
from inference.layers.transformer import Transformer

from .. import tiny
from .compare import CACHE, DECODERS, assert_same, cache_of, ids
from .test_generate import SCORES

LONG = {"max_position_embeddings": 512, "eos_token_id": None}
REQUEST = SCORES | {"max_new_tokens": 5}


@pytest.fixture
def counted(monkeypatch):
    """Return a function that calls `generate`, and returns its result and the number of tokens that the model ran."""
    counts, load = [], Transformer.load
    monkeypatch.setattr(Transformer, "load", lambda *a, **k: counts.append(len(a[2])) or load(*a, **k))

    def generate(engine, *args, **kwargs):
        counts.clear()
        return engine.generate(*args, **kwargs), sum(counts)

    return generate


def pair(family, device="cpu", **config):
    stock = tiny.model(family, **LONG).to(device)
    return stock, init_inference(copy.deepcopy(stock), speculate=False, **config)


@pytest.mark.parametrize("family", [*DECODERS, "mistral"])
def test_reuse_gives_stocks_scores(family, device, counted):
    stock, engine = pair(family, device)
    first = ids(1, 150)
    answered = stock.generate(first, max_new_tokens=5)
    for prompt, reused in [
        (first, 0),
        (first, 149),
        (first[:, :128], 127),
        (first[:, :65], 64),
        (torch.cat([first[:, :100], first[:, 100:120] % 97 + 4], 1), 100),
        (torch.cat([answered, ids(1, 9)], 1), 154),
        (first, 149),  # What the others wrote after the shared tokens has not reached its pages.
    ]:
        result, count = counted(engine, prompt, **REQUEST)
        assert_same(result, stock.generate(prompt, **REQUEST))
        assert count == prompt.shape[1] - reused + 4


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "int8", "int4"])
def test_a_reused_answer_stays_within_the_formats_error(dtype, counted):
    stock, engine = pair("llama", dtype=dtype)
    prompt = torch.cat([engine.generate(ids(1, 30), max_new_tokens=60, **SCORES).sequences, ids(1, 5)], 1)
    request = SCORES | {"max_new_tokens": 1, "attention_mask": torch.ones_like(prompt)}
    result, count = counted(engine, prompt, **request)
    assert count == 6
    reused, expected = result.scores[0], stock(prompt).logits[:, -1]
    engine.destroy()
    fresh = engine.generate(prompt, **request).scores[0]
    assert tiny.relative_error(reused, fresh) < tiny.relative_error(fresh, expected)


def test_equal_ids_under_other_inputs_are_not_reused(device, subtests):
    stock, engine = pair("gpt2", device)
    prompt, mask = ids(1, 40), torch.ones(1, 40, dtype=torch.long)
    foreign = cache_of(stock(ids(1, 20)))
    for name, options in {
        "positions": lambda: {"position_ids": torch.arange(40)[None] + 7},
        "positions that jump": lambda: {"position_ids": torch.arange(40)[None] * 2},
        "token types": lambda: {"token_type_ids": mask},
        "padding": lambda: {"attention_mask": mask * (torch.arange(40) >= 3)},
        "a hole": lambda: {"attention_mask": mask * (torch.arange(40) != 3)},
        "another text's cache": lambda: {CACHE: copy.deepcopy(foreign)},
    }.items():
        with subtests.test(name):
            for order in (dict, options), (options, dict):
                engine.destroy()
                for make_options in order:
                    assert_same(
                        engine.generate(prompt, **REQUEST, **make_options()),
                        stock.generate(prompt, **REQUEST, **make_options()),
                    )


def test_the_cache_is_bounded_and_evicts_the_least_recently_used(counted):
    page = pair("llama")[1]._runner.model.internal_cache_layout.paged.page_bytes
    engine = pair("llama", prefix_cache_mb=4.5 * page / 1e6)[1]
    a, b, c = (ids(1, 100) for _ in range(3))
    counts = [counted(engine, prompt, max_new_tokens=1)[1] for prompt in (a, b, a, c, a, b)]
    assert counts == [100, 100, 1, 100, 1, 100]
    long = ids(1, 400)
    assert [counted(engine, long, max_new_tokens=1)[1] for _ in range(2)] == [400, 400 - 256]
    assert engine._runner.prefix_cache.nbytes == 4 * page


def test_prefix_cache_mb_of_zero_disables_reuse(counted):
    engine, prompt = pair("llama", prefix_cache_mb=0)[1], ids(1, 100)
    assert [counted(engine, prompt, max_new_tokens=1)[1] for _ in range(2)] == [100, 100]


@pytest.mark.parametrize("options", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}], ids=str)
def test_rows_with_one_prompt_run_it_once(options, counted):
    engine = pair("llama", prefix_cache_mb=0)[1]
    assert counted(engine, ids(1, 100), max_new_tokens=3, **options)[1] == 99 + 4 * 3
