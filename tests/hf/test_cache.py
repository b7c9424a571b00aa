"""A cache's tensors are the caller's to keep, as transformers' own are."""

import copy
import io

import pytest
import torch
import transformers

from .. import tiny
from .compare import CACHE, DECODERS, assert_same, cache_of, ids


def cache_tensors(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def restore(cache, tensors):
    for layer, pair in zip(cache.layers, tensors, strict=True):
        layer.keys, layer.values = pair


def branch_by_restoring(model, cache, first, second):
    trunk = cache_tensors(cache)
    model(first, **{CACHE: cache})
    kept = cache_tensors(cache)
    restore(cache, trunk)
    model(second, **{CACHE: cache})
    restore(cache, kept)


def branch_by_cropping(model, cache, first, second):
    model(first, **{CACHE: cache})
    kept = cache_tensors(cache)
    cache.crop(-first.shape[1])
    model(second, **{CACHE: cache})
    restore(cache, kept)


def edit_in_place(model, cache, first, second):
    model(first, **{CACHE: cache})
    cache.layers[0].values[:, :, 1] = 3


@pytest.mark.parametrize("use", [branch_by_restoring, branch_by_cropping, edit_in_place])
@pytest.mark.parametrize("family", DECODERS)
def test_cache_tensors_that_the_caller_keeps_or_edits_behave_as_in_stock(family, use, device):
    prompt, first, second, last = ids(4, 2, 3)
    outputs = []
    for model in tiny.pair(family, device):
        cache = cache_of(model(prompt))
        model(prompt, **{CACHE: cache})  # From here on, our cache has spare capacity.
        use(model, cache, first, second)
        outputs.append(model(last, **{CACHE: cache}))
    assert_same(*outputs)


def test_a_cache_can_be_read_during_generate(device):
    tokens, caches = ids(1, 6), []
    for model in tiny.pair("llama", device):
        caches.append(cache := cache_of(model(tokens[:, :3])))
        peek = transformers.LogitsProcessorList([lambda _, scores, cache=cache: cache_tensors(cache) and scores])
        model.generate(tokens, min_new_tokens=5, max_new_tokens=5, logits_processor=peek, **{CACHE: cache})
    assert_same(*map(cache_tensors, caches))


def test_saved_cache_is_as_small_as_stocks(device):
    stock, engine = tiny.pair("llama", device)
    tokens, sizes = ids(1, 40), []
    request = {"max_new_tokens": 1000, "return_dict_in_generate": True, "eos_token_id": list(range(tiny.VOCABULARY))}
    for model in stock, engine:
        cache = cache_of(model.generate(tokens, **request))
        for saved in cache_tensors(copy.deepcopy(cache)), cache:
            torch.save(saved, file := io.BytesIO())
            sizes.append(file.tell())
    assert sizes[2] == sizes[0] and sizes[3] < 1.1 * sizes[1]
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(engine(tokens[:, :2], **{CACHE: loaded}).logits, stock(tokens.repeat(1, 2)[:, :42]).logits[:, 40:])


def test_gradient_through_a_cache_is_not_cut():
    stock, engine = tiny.pair("llama")
    tokens, prefix = ids(1, 3), torch.randn(1, 2, 4, 12, requires_grad=True)

    def gradient(model):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(prefix, prefix, layer)
        return torch.autograd.grad(model(tokens, **{CACHE: cache}).logits.sum(), prefix)

    with pytest.warns(UserWarning, match="gradient"):
        assert_same(gradient(engine), gradient(stock))
