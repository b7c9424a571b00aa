"""Whisper's own `generate` around our loop, on a tiny model whose tokens from 81 on are timestamps."""

import copy
from unittest import mock

import pytest
import torch

from inference import init_inference

from ..hf.compare import assert_same
from ..hf.test_generate import in_loop
from . import models

pytestmark = pytest.mark.filterwarnings("error:fused-inference cannot fuse")

SPECIAL = {"lang_to_id": {"<|en|>": 74, "<|de|>": 75}, "task_to_id": {"translate": 76, "transcribe": 77}}
SPECIAL |= {"prev_sot_token_id": 78, "no_timestamps_token_id": 80, "is_multilingual": True, "max_length": 40}
SPECIAL |= {"alignment_heads": [[1, 0], [0, 2]], "suppress_tokens": [0, 9, 26], "begin_suppress_tokens": [2]}


@pytest.fixture(scope="module")
def pair():
    stock = models.model("whisper", eos_token_id=70, pad_token_id=70)
    vars(stock.generation_config).update(SPECIAL, _from_model_config=False)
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


def test_token_timestamps_match_stock(pair):
    actual, expected = (model.generate(**sounds(140, 90), return_token_timestamps=True) for model in reversed(pair))
    assert_same(*([output["sequences"], output["token_timestamps"]] for output in (actual, expected)))


def test_one_sound_is_encoded_once_and_not_kept(pair):
    encoder, request = pair[1]._runners[1], sounds(140) | FALLBACK
    with mock.patch.object(encoder, "forward", wraps=encoder.forward) as passes:
        for count in 1, 2:
            pair[1].generate(**request)
            assert passes.call_count == count
