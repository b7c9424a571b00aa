import pytest
import torch

from inference.hf.generation.beams import fast_topk

from .. import tiny
from .compare import CACHE, DECODERS, assert_same, cache_of, ids
from .test_generate import ENDS, SCORES, FavourOdd, StopAtMultiple, in_loop

MANY_ENDS = {"eos_token_id": list(range(10, 40, 2))}
CASES = {
    "no end token": {"eos_token_id": None},
    "end tokens": MANY_ENDS | {"num_return_sequences": 3},
    "early stopping": MANY_ENDS | {"early_stopping": True, "output_logits": True},
    "never stopping": MANY_ENDS | {"early_stopping": "never", "length_penalty": 2.0},
    "short is better": MANY_ENDS | {"length_penalty": -0.5, "pad_token_id": 5, "num_return_sequences": 2},
    "processors": ENDS | {"no_repeat_ngram_size": 2, "min_new_tokens": 4, "logits_processor": [FavourOdd()]},
    "criterion": {"stopping_criteria": [StopAtMultiple()], "renormalize_logits": True},
    "one token": {"max_new_tokens": 1},
}


@pytest.mark.parametrize("family", DECODERS)
def test_sequences_and_scores_match_stock(family, device, subtests):
    stock, engine = tiny.pair(family, device, max_position_embeddings=128)
    for name, options in CASES.items():
        with subtests.test(name), in_loop("ours", engine.module):
            request = tiny.padded([2, 60, 9], "left") | SCORES | {"num_beams": 3, "max_new_tokens": 10} | options
            assert_same(engine.generate(**request), stock.generate(**request))


def test_sampled_beams_follow_stocks_seed(device):
    request, results = {"input_ids": ids(2, 4), "num_beams": 3, "do_sample": True, "max_new_tokens": 8}, []
    for model in tiny.pair("llama", device):
        torch.manual_seed(1)
        results.append(model.generate(**request, return_dict_in_generate=True, output_scores=True))
    assert_same(results[1].sequences, results[0].sequences)
    assert_same(results[1].sequences_scores, results[0].sequences_scores)


def test_beams_begin_from_a_cache_and_return_one(device):
    prompt, results = ids(1, 9), []
    for model in tiny.pair("llama", device):
        cache = cache_of(model(prompt[:, :5].repeat(2, 1)))
        result = model.generate(prompt, num_beams=2, max_new_tokens=6, **SCORES, **{CACHE: cache})
        results.append((result, cache_of(result).layers[1].keys))
    assert_same(results[1], results[0])


@pytest.mark.parametrize("size", [4096, 5001])
def test_fast_topk_matches_torch_topk(size):
    values = torch.randn(3, size)
    values[0, -3:] += 9
    values[1, 130:137] += 9
    tied, few = values.round(), torch.where(values > 8, values, -torch.inf)
    for scores in values, tied, few:
        assert all(map(torch.equal, fast_topk(scores, 8), scores.topk(8)))
