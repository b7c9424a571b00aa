"""Whisper's own `generate` around our loop, on a tiny model whose tokens from 81 on are timestamps."""

import copy
import sys
from unittest import mock

import peft
import pytest
import torch

from inference import init_inference
from inference.hf.generation import whisper

from .. import tiny
from ..hf.compare import assert_same
from ..hf.test_generate import in_loop
from . import models

pytestmark = pytest.mark.filterwarnings("error:fused-inference cannot fuse")

SPECIAL = {"lang_to_id": {"<|en|>": 74, "<|de|>": 75}, "task_to_id": {"translate": 76, "transcribe": 77}}
SPECIAL |= {"prev_sot_token_id": 78, "no_timestamps_token_id": 80, "is_multilingual": True, "max_length": 40}
SPECIAL |= {"alignment_heads": [[1, 0], [0, 2]], "suppress_tokens": [0, 9, 26], "begin_suppress_tokens": [2]}


def stock_model():
    stock = models.model("whisper", eos_token_id=70, pad_token_id=70)
    vars(stock.generation_config).update(SPECIAL, _from_model_config=False)
    return stock


@pytest.fixture(scope="module")
def pair():
    stock = stock_model()
    return stock, init_inference(copy.deepcopy(stock))


def sounds(*frames):
    mask = torch.arange(max(140, *frames)) < torch.tensor(frames)[:, None]
    features = torch.randn(len(frames), 8, mask.shape[1], generator=torch.Generator().manual_seed(2))
    return {"input_features": features * mask[:, None], "attention_mask": mask.long(), "max_new_tokens": 8}


STAMPED = {"return_timestamps": True}
FALLBACK = {"temperature": (0.0, 0.5), "top_k": 1, "logprob_threshold": 0.0, "no_speech_threshold": 0.9}
REQUESTS = {
    "languages": sounds(140, 90),
    "timestamps with beams": sounds(140) | STAMPED | {"num_beams": 3},
    "long and unequal": sounds(400, 200) | STAMPED | {"condition_on_prev_tokens": True, "language": "de"},
    "fallback": sounds(140, 100) | STAMPED | FALLBACK,
    "a prompt up to the last position": sounds(140) | {"prompt_ids": torch.arange(30, 58), "language": "en"},
}


@pytest.mark.parametrize("request_", REQUESTS.values(), ids=REQUESTS)
def test_our_loop_gives_stocks_tokens(request_, pair):
    stock, engine = pair
    with in_loop("ours", engine.module):
        actual = engine.generate(**request_)
    assert actual.numel() and torch.equal(actual, stock.generate(**request_))


TIMED = {"return_token_timestamps": True}
EARLY_ENDS = {"sequence_bias": [[[70], 2.5]], "max_new_tokens": 14}
TIMED_REQUESTS = REQUESTS | {
    "no mask": {"input_features": sounds(140)["input_features"], "max_new_tokens": 8},
    "rows that end early": sounds(140, 90, 120, 50) | EARLY_ENDS,
    "beams that end early": sounds(140, 90, 120, 50) | EARLY_ENDS | {"num_beams": 3},
    "long with beams": sounds(330, 400) | {"condition_on_prev_tokens": True, "num_beams": 2},
    "windows past the end of the sound": sounds(20) | STAMPED,
    "one frame": sounds(1),
    "one token": sounds(140) | {"max_new_tokens": 1},
    "two tokens": sounds(140) | {"max_new_tokens": 2},
    "several sequences": sounds(140, 140)
    | {"do_sample": True, "temperature": 0.7, "top_k": 1, "num_return_sequences": 2, "attention_mask": None},
}


def assert_same_times(actual, expected):
    for name in "sequences", "token_timestamps":
        torch.testing.assert_close(actual[name].cpu(), expected[name].cpu(), rtol=0, atol=0)


@pytest.mark.parametrize("name", TIMED_REQUESTS)
def test_our_loop_gives_stocks_token_timestamps(name, pair):
    (stock, engine), request = pair, TIMED_REQUESTS[name] | TIMED
    with in_loop("ours", engine.module):
        actual = engine.generate(**request)
    assert_same_times(actual, stock.generate(**request))
    assert "end early" not in name or len(set((actual["sequences"] != 70).sum(1).tolist())) > 1


def test_token_timestamps_on_every_back_end(device):
    stock = stock_model().to(device)
    request = {name: x.to(device) if torch.is_tensor(x) else x for name, x in REQUESTS["long and unequal"].items()}
    engine = init_inference(copy.deepcopy(stock))
    assert_same_times(engine.generate(**request, **TIMED), stock.generate(**request, **TIMED))


def test_token_timestamps_follow_an_adapter():
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "k_proj"], lora_alpha=32, init_lora_weights=False)
    stock, request = peft.get_peft_model(stock_model(), config).eval(), sounds(140, 90) | TIMED
    engine = init_inference(copy.deepcopy(stock))
    with in_loop("ours", engine.module):
        actual = engine.generate(**request)
    assert_same_times(actual, stock.generate(**request))


def test_attention_weights_match_stock_with_a_narrow_cache(pair, monkeypatch):
    stock, request, seen = pair[0], sounds(140) | TIMED | {"language": "en"}, []
    monkeypatch.setattr(whisper, "start_frames", lambda weights, width: seen.append(weights) or [0] * weights.shape[1])
    tokens = init_inference(copy.deepcopy(stock), kv_dtype="int8").generate(**request, return_dict_in_generate=True)
    inputs = {"input_features": request["input_features"], "decoder_input_ids": tokens["sequences"][:, :-1]}
    layers = stock(**inputs, output_attentions=True).cross_attentions
    expected = torch.stack([layers[layer][0, head, 4:] for layer, head in SPECIAL["alignment_heads"]])
    assert tiny.relative_error(seen[0], expected) < 0.05


def test_the_output_has_what_was_asked_for(pair):
    (stock, engine), request = pair, sounds(140) | TIMED | {"return_dict_in_generate": True}
    expected = stock.generate(**request)
    with in_loop("ours", engine.module):
        actual = engine.generate(**request)
    assert set(actual) == {name for name in expected if not name.endswith("attentions")}
    assert_same(actual["scores"], expected["scores"])
    actual = engine.generate(**request, output_attentions=True)
    assert set(actual) == set(expected)
    assert_same_times(actual, expected)


def test_transformers_loop_still_gives_token_timestamps(pair):
    request = sounds(140, 90) | TIMED | {"output_hidden_states": True}
    assert_same_times(pair[1].generate(**request), pair[0].generate(**request))


def test_a_users_own_alignment_is_used(pair, monkeypatch):
    module = sys.modules[type(pair[0]).generate_with_fallback.__module__]
    monkeypatch.setattr(module, "_median_filter", lambda values, width: values.flip(-1))
    assert_same_times(*(model.generate(**sounds(140), **TIMED) for model in pair))


def test_an_input_that_falls_back_alone_is_aligned_with_its_own_length(pair):
    """transformers raises IndexError here, so the reference is that input by itself."""
    (stock, engine), request = pair, sounds(140, 60, 100) | {"language": "en"}
    request = {name: x[[1, 0, 2]] if torch.is_tensor(x) else x for name, x in request.items()} | TIMED
    expected = stock.generate(**{name: x[1:2] if torch.is_tensor(x) else x for name, x in request.items()})
    request |= {"temperature": (0.0, 0.5), "top_k": 1, "logprob_threshold": -1.75}  # Only the second is below that.
    with mock.patch.object(whisper, "start_frames", wraps=whisper.start_frames) as alignments:
        actual = engine.generate(**request)
    assert alignments.call_count == 4
    assert_same_times({name: values[1:2] for name, values in actual.items()}, expected)


def test_an_alignment_head_that_the_model_lacks_is_refused(pair):
    with pytest.raises(ValueError, match="a layer below 2 and a head below 4"):
        pair[1].generate(**sounds(140), **TIMED, alignment_heads=[[0, 4]])


def test_one_sound_is_encoded_once_and_not_kept(pair):
    encoder, request = pair[1]._runners[1], sounds(140) | FALLBACK
    with mock.patch.object(encoder, "forward", wraps=encoder.forward) as passes:
        for count in 1, 2:
            pair[1].generate(**request)
            assert passes.call_count == count
