"""Bad input gets an error that names its cause, and leaves the engine and the caller's cache usable."""

import copy

import pytest
import torch
import transformers

from inference import init_inference
from inference.system import container

from .. import tiny
from .compare import CACHE, FAMILIES, assert_same, cache_of, ids
from .test_generate import Collector

GOOD = torch.tensor([[3, 4, 5], [6, 7, 8]])
ANY_FAMILY = [
    ("input_ids is out of range: -1", {"input_ids": torch.tensor([[3, -1]])}),
    ("input_ids is out of range: 101", {"input_ids": torch.tensor([[3, tiny.VOCABULARY]])}),
    ("input_ids is out of range", {"input_ids": torch.tensor([[3, 2**40]]), "attention_mask": torch.tensor([[1, 0]])}),
    ("input_ids must be a tensor of integers", {"input_ids": GOOD.float()}),
    ("input_ids must be a tensor of integers", {"input_ids": GOOD.bfloat16()}),
    ("input_ids must be a tensor of integers", {"input_ids": GOOD.bool()}),
    ("input_ids must be a tensor", {"input_ids": GOOD.tolist()}),
    ("input_ids holds no tokens", {"input_ids": GOOD[:, :0]}),
    ("input_ids holds no tokens", {"input_ids": GOOD[:0]}),
    ("exactly one", {"input_ids": None}),
    ("exactly one", {"inputs_embeds": torch.zeros(2, 3, 48)}),
    ("inputs_embeds has shape", {"input_ids": None, "inputs_embeds": torch.zeros(2, 3, 47)}),
    ("inputs_embeds must be floating", {"input_ids": None, "inputs_embeds": torch.zeros(2, 3, 48).long()}),
    ("attention_mask has shape", {"attention_mask": torch.ones(2, 4)}),
    ("attention_mask has shape", {"attention_mask": torch.ones(2, 2)}),
    ("attention_mask has shape", {"attention_mask": torch.ones(3, 3)}),
    ("attention_mask has shape", {"attention_mask": torch.ones(2, 3, 3)}),
    ("attention_mask has shape", {"attention_mask": torch.zeros(2, 1, 3, 4)}),
    ("mask", {"attention_mask": torch.zeros(2, 3, 3, 3)}),
    ("attention_mask must be a tensor", {"attention_mask": [[1, 1, 1]] * 2}),
    ("additive mask must be 4-D", {"attention_mask": torch.tensor([[0, 0, -1e9]] * 2)}),
    ("position_ids has shape", {"position_ids": torch.arange(4)[None]}),
    ("position_ids must be a tensor of integers", {"position_ids": torch.zeros(2, 3)}),
    ("must be a transformers Cache", {CACHE: ((torch.zeros(1),) * 2,) * 2}),
]
LEARNED_TABLES = [
    ("position is out of range: 64", {"input_ids": torch.full((1, 65), 3)}),
    ("position is out of range: 64", {"position_ids": torch.tensor([[0, 1, 64]])}),
    ("position is out of range: -1", {"position_ids": torch.tensor([[-1, 0, 1]])}),
    ("token_type_ids is out of range", {"token_type_ids": GOOD + 200}),
    ("token_type_ids is out of range", {"token_type_ids": -GOOD}),
    ("token_type_ids has shape", {"token_type_ids": torch.zeros(2, 4).long()}),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_bad_forward_arguments_are_named(family, device, subtests):
    stock, engine = tiny.pair(family, device)
    for message, request in ANY_FAMILY + (LEARNED_TABLES if family != "llama" else []):
        with subtests.test(message), pytest.raises((ValueError, TypeError), match=message):
            engine(**{"input_ids": GOOD} | request)
    assert_same(engine(GOOD), stock(GOOD))


def test_bad_generate_arguments_are_named(device):
    stock, engine = tiny.pair("gpt2", device)
    cache = cache_of(engine(GOOD[:, :2]))
    for message, request in [
        ("input_ids is out of range", {"input_ids": GOOD + 200}),
        ("attention_mask has shape", {"attention_mask": torch.tensor([[0, 1, 1, 1]] * 2)}),
        ("attention_mask has shape", {"attention_mask": torch.ones(2, 4, dtype=torch.long)}),
        ("position is out of range: 64", {"min_new_tokens": 70, CACHE: cache}),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.generate(**{"input_ids": GOOD, "max_new_tokens": 70} | request)
    assert_same(engine.generate(GOOD, max_new_tokens=5, **{CACHE: cache}), stock.generate(GOOD, max_new_tokens=5))


def test_a_mismatched_cache_is_refused(device):
    stock, engine = tiny.pair("llama", device)
    cache = cache_of(engine(GOOD))
    uneven, narrow = copy.deepcopy(cache), copy.deepcopy(cache)
    uneven.layers[1].crop(-1)
    narrow.layers[1].values = narrow.layers[1].values[..., :6]
    for message, tokens, bad in [
        ("The cache holds", ids(3, 1), cache),
        ("The cache holds", GOOD, narrow),
        ("The cache holds", GOOD, cache_of(tiny.model("gpt2")(GOOD))),
        ("different lengths", GOOD, uneven),
        ("different lengths", GOOD, cache_of(tiny.model("llama", num_hidden_layers=1)(GOOD))),
    ]:
        with pytest.raises(ValueError, match=message):
            engine(tokens, **{CACHE: bad})
    assert_same(engine(GOOD, **{CACHE: cache}).logits, stock(GOOD.repeat(1, 2)).logits[:, 3:])


def test_logits_that_are_not_finite_are_an_error(device):
    model = tiny.model("llama")
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        init_inference(model).generate(GOOD, max_new_tokens=2)


@pytest.mark.parametrize("task", [None, transformers.AutoModel])
def test_a_request_larger_than_any_memory_is_refused(task):
    stock, engine = tiny.pair("llama", task=task)
    with pytest.raises(MemoryError, match="GB are free"):
        engine(GOOD[:1, :1].expand(10**6, 10**6))
    with pytest.raises(MemoryError, match="GB are free"):
        engine(ids(1, 10**6), output_attentions=True)
    assert_same(engine(GOOD), stock(GOOD))


def test_a_cache_larger_than_the_free_memory_is_refused_unless_rows_take_turns(monkeypatch):
    """With a streamer all rows must run at once. Without one, they can take turns."""
    engine = tiny.pair("llama")[1]
    monkeypatch.setattr(container, "free_memory", lambda: 100e6)
    request = {"input_ids": ids(1000, 2), "max_new_tokens": 1000, "eos_token_id": list(range(tiny.VOCABULARY))}
    with pytest.raises(MemoryError, match=r"The KV cache would take 0\.4 GB"):
        engine.generate(**request, streamer=Collector())
    assert engine.generate(**request).shape == (1000, 3)


def test_logits_larger_than_the_free_memory_are_refused(monkeypatch):
    engine = tiny.pair("llama", vocab_size=50_000)[1]
    monkeypatch.setattr(container, "free_memory", lambda: 100e6)
    with pytest.raises(MemoryError, match=r"50,000 logits would take 0\.4 GB"):
        engine.generate(ids(1000, 1), max_new_tokens=1, no_repeat_ngram_size=2)
