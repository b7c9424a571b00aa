"""`generate` of encoder-decoders, against stock transformers."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from inference import init_inference
from inference.engine import cross_attention

from .. import tiny
from ..cases import cases
from ..engine.running import Memory, without_cycle_collection
from ..families.backends import MAIN
from ..hf.compare import CACHE, assert_same, cache_of
from ..hf.test_generate import Collector, in_loop
from . import models

pytestmark = pytest.mark.filterwarnings("error:fused-inference cannot fuse")

LENGTH = {"max_new_tokens": 9}
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
PROMPTS = {f"decoder_{name}": tensor for name, tensor in tiny.padded([4, 1, 3], "left").items()}
OUR_LOOP = {
    "greedy": {},
    "details": DETAILS,
    "beams": DETAILS | {"num_beams": 3, "length_penalty": 2.0},
    "penalties": {"num_beams": 2, "no_repeat_ngram_size": 2, "forced_bos_token_id": 5, "min_length": 4},
    "suppressed": DETAILS | {"suppress_tokens": [*range(3, 60), 500], "begin_suppress_tokens": list(range(60, 90))},
    "left-padded prompts": DETAILS | PROMPTS,
    "no cache": {"use_cache": False},
}


def is_quick_case(name, backend):
    return name not in ("mt5", "mbart") if backend == MAIN[0] else name == "bart"


@pytest.mark.parametrize(("name", "device"), cases(models.GENERATING, MAIN, quick=is_quick_case), indirect=["device"])
def test_requests_match_stock(name, device, subtests):
    stock, engine = models.pair(name, device)
    for case, options in OUR_LOOP.items():
        with subtests.test(case):
            moved = {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}
            request = models.source(stock) | LENGTH | moved
            with in_loop("ours", engine.module):
                actual = engine.generate(**request)
            assert_same(actual, stock.generate(**request))


@pytest.mark.parametrize("name", ["flan-t5", "marian", "marian-two-vocabularies"])
def test_padded_embedded_long_and_encoded_sources_match_stock(name):
    stock, engine = models.pair(name)
    source = models.source(stock, "left")
    embeddings = {"inputs_embeds": torch.randn(3, 12, 48), "attention_mask": source["attention_mask"]}
    long = models.source(stock, lengths=[65, 90, 64])
    beams = [source | {"num_beams": 3, "num_return_sequences": 2}] * ("two" not in name)  # There, 5.17's own fail.
    for request in source, embeddings, long, *beams:
        with in_loop("ours", engine.module):
            actual = engine.generate(**request, **LENGTH, **DETAILS)
        assert_same(actual, stock.generate(**request, **LENGTH, **DETAILS))
    encoded = {"encoder_outputs": engine.get_encoder()(**source), "attention_mask": source["attention_mask"]}
    assert_same(engine.generate(**encoded, **LENGTH), stock.generate(**source, **LENGTH))


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_attentions_come_from_the_stock_loop_with_one_pass_of_the_encoder(name, beams):
    stock, engine = models.pair(name)
    request = models.source(stock) | LENGTH | DETAILS | {"num_beams": beams}
    request |= {"output_attentions": True, "output_hidden_states": True}
    encoder = engine._runners[1]
    with mock.patch.object(encoder, "forward", wraps=encoder.forward) as passes:
        assert_same(engine.generate(**request), stock.generate(**request))
    assert passes.call_count == 1


def test_a_streamer_matches_stock_with_and_without_holes_in_the_mask():
    request = models.source(models.model("bart"), lengths=[9]) | LENGTH
    for hole in False, True:
        request["attention_mask"][0, 2] = not hole
        streamers = Collector(), Collector()
        for model, streamer in zip(models.pair("bart"), streamers, strict=True):
            model.generate(**request, streamer=streamer)
        assert streamers[0].seen == streamers[1].seen


@pytest.mark.parametrize("side", ["left", "right"])
def test_stock_continues_the_returned_cache(side):
    stock, engine = models.pair("bart")
    source = models.source(stock, side)
    first = engine.generate(**source, max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True)
    last, expected = first.sequences[:, -1:], stock(**source, decoder_input_ids=first.sequences).logits[:, -1:]
    assert_same(stock(**source, decoder_input_ids=last, **{CACHE: cache_of(first)}).logits, expected)


def test_beams_share_the_encoders_keys():
    stock, engine = models.pair("t5")
    with mock.patch.object(cross_attention, "_write", wraps=cross_attention._write) as write:
        engine.generate(**models.source(stock), **LENGTH, num_beams=4)
    assert [len(call.args[1]) for call in write.call_args_list] == [3 + 12 + 9]


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_threads_share_steps_and_no_prefixes(dtype):
    """All requests have the same decoder prompt, but its keys and values depend on the source."""
    stock, engine = models.pair("flan-t5", dtype=dtype)
    prompt = {"decoder_input_ids": torch.arange(20)[None], "max_new_tokens": 12, "min_new_tokens": 12}
    requests = [models.source(stock, lengths=[5 + 17 * i]) | prompt | {"num_beams": 1 + i % 3} for i in range(6)]
    alone = [(stock if dtype == "fp32" else engine).generate(**request) for request in requests]
    with ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(lambda request: engine.generate(**request), requests)), alone)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"no_repeat_ngram_size": 2}], ids=str)
def test_a_finished_call_frees_its_encoders_keys_at_once(options, monkeypatch):
    stock, engine = models.pair("t5")
    memory = Memory(monkeypatch)
    with without_cycle_collection():
        engine.generate(**models.source(stock), **LENGTH, **options)
        assert memory.peak and not memory.used


def test_changes_after_conversion_are_followed_or_refused():
    stock, engine = models.pair("t5")
    request = models.source(stock) | LENGTH | DETAILS
    stock.config.scale_decoder_outputs = engine.config.scale_decoder_outputs = False
    assert_same(engine.generate(**request), stock.generate(**request))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        models.pair("bart")[1].final_logits_bias[0, 3] = 1


def test_an_assistant_model_changes_no_token():
    stock, engine = models.pair("t5")
    request = models.source(stock, lengths=[9]) | LENGTH
    assert_same(engine.generate(**request, assistant_model=models.pair("t5")[1].module), stock.generate(**request))


def test_an_infinite_final_logits_bias_bans_its_token():
    stock = models.model("bart")
    request = models.source(stock) | LENGTH
    stock.final_logits_bias[0, stock.generate(**request)[0, 1]] = -torch.inf
    assert_same(stock.generate(**request), init_inference(stock).generate(**request))


@pytest.mark.parametrize("name", ["whisper", "bart"])
def test_a_callback_may_run_any_encoder(name):
    (stock, engine), (other_stock, other) = models.pair(name), models.pair(name, activation_function="relu")
    source, encoded_outputs = models.source(stock), []

    def process(ids, scores):
        encoded_outputs.append([model.get_encoder()(**source) for model in (other, engine)])
        return scores

    engine.generate(**source, max_new_tokens=1, logits_processor=[process])
    assert_same(encoded_outputs[0], [model.get_encoder()(**source) for model in (other_stock, stock)])
