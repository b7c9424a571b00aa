"""wav2vec2-base and Parakeet against stock transformers, on synthesized speech."""

import numpy as np
import pytest
import torch
import transformers as tf

from inference import from_pretrained, init_inference

from .. import tiny
from ..tasks.test_real_weights import TOLERANCE, no_gradients, speech  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fused-inference cannot fuse")]

NAME = "facebook/wav2vec2-base-960h"


def test_a_padded_batch_matches_stock_in_fp32_and_stays_close_in_int8(speech):  # noqa: F811
    extractor, stock = tf.AutoFeatureExtractor.from_pretrained(NAME), tf.AutoModelForCTC.from_pretrained(NAME)
    options = {"sampling_rate": 16000, "padding": True, "return_attention_mask": True, "return_tensors": "pt"}
    batch = extractor([speech[0], speech[1][: 12 * 16000]], **options)
    expected, exact = stock(**batch).logits, from_pretrained(NAME, dtype="fp32", allow_linear=False)(**batch).logits
    assert tiny.relative_error(exact, expected) < TOLERANCE and torch.equal(exact.argmax(-1), expected.argmax(-1))
    rounded = from_pretrained(NAME, dtype="int8", allow_linear=False)(**batch).logits
    assert (rounded.argmax(-1) == expected.argmax(-1)).float().mean() > 0.97


def test_the_pipeline_matches_stock_in_chunks_and_with_word_times(speech):  # noqa: F811
    recognizer = tf.pipeline("automatic-speech-recognition", NAME)
    requests = [(speech[0], {"return_timestamps": "word"}), (speech[1], {"chunk_length_s": 15, "batch_size": 2})]
    expected = [recognizer(np.copy(sound), **options) for sound, options in requests]
    engine = init_inference(recognizer, allow_linear=False)
    assert all(len(result["text"].split()) > 15 for result in expected)
    assert [engine(np.copy(sound), **options) for sound, options in requests] == expected


def test_parakeet_gives_stocks_tokens_for_a_padded_batch(speech):  # noqa: F811
    name, sounds = "nvidia/parakeet-ctc-0.6b", [speech[0], speech[1][: 12 * 16000]]
    batch = tf.AutoProcessor.from_pretrained(name)(sounds, sampling_rate=16000, return_tensors="pt")
    options = {"return_dict_in_generate": True}
    expected = tf.AutoModelForCTC.from_pretrained(name, dtype="float32").generate(**batch, **options)
    actual = from_pretrained(name, dtype="fp32", allow_linear=False).generate(**batch, **options)
    assert torch.equal(actual.sequences, expected.sequences) and len(actual.sequences.unique()) > 20
    assert tiny.relative_error(actual.logits, expected.logits) < TOLERANCE
