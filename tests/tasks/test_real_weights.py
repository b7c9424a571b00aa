"""Real checkpoints in fp32 against stock transformers, on real text, speech and a photograph."""

import copy
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from PIL import Image
from sklearn.datasets import load_sample_images

from inference import from_pretrained, init_inference
from inference.evaluate import texts
from inference.hf.transcription.sound import read

from .. import tiny
from ..cli import saved
from ..hf.test_generate import in_loop
from . import models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fused-inference cannot fuse")]

PASSAGES = texts.passages(texts.BUILT_IN_TEXT)
PHOTOS = [Image.fromarray(pixels) for pixels in load_sample_images().images]
TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(name, task):
    return task.from_pretrained(name, dtype="float32"), from_pretrained(name, dtype="fp32", model_class=task)


@pytest.mark.parametrize(
    ("name", "prefix", "requests"),
    [
        ("google-t5/t5-small", "translate English to German: ", [{}, {"num_beams": 4}]),
        ("google/flan-t5-small", "summarize: ", [{}, {"num_beams": 4}]),
        ("facebook/bart-large-cnn", "", [{"max_new_tokens": None}]),  # Its own config has beams and penalties.
    ],
)
def test_text_to_text_models_match_stock(name, prefix, requests):
    stock, engine = pair(name, tf.AutoModelForSeq2SeqLM)
    sources = [prefix + PASSAGES[0], prefix + " ".join(PASSAGES[1:4])]
    batch = tf.AutoTokenizer.from_pretrained(name)(sources, padding=True, return_tensors="pt")
    for options in requests:
        expected = stock.generate(**batch, **{"max_new_tokens": 40} | options)
        with in_loop("ours", engine.module):
            assert torch.equal(engine.generate(**batch, **{"max_new_tokens": 40} | options), expected)
    ours, theirs = (model(**batch, decoder_input_ids=expected).logits for model in (engine, stock))
    assert tiny.relative_error(ours, theirs) < TOLERANCE


def test_flan_t5_in_fp16_gives_stocks_tokens():
    name = "google/flan-t5-small"
    stock = tf.AutoModelForSeq2SeqLM.from_pretrained(name)
    batch = tf.AutoTokenizer.from_pretrained(name)("Translate to German: " + PASSAGES[0], return_tensors="pt")
    expected = stock.generate(**batch, max_new_tokens=30)
    for engine in from_pretrained(name, dtype="fp16"), init_inference(copy.deepcopy(stock).half()):
        assert torch.equal(engine.generate(**batch, max_new_tokens=30), expected)


def test_the_zero_shot_pipeline_matches_stock():
    classifier = tf.pipeline("zero-shot-classification", "facebook/bart-large-mnli")
    request = {"sequences": PASSAGES[0][:200], "candidate_labels": ["nature", "finance", "sport"]}
    expected, engine = classifier(**request), init_inference(classifier, allow_linear=False)
    actual = engine(**request)
    assert actual["labels"] == expected["labels"] and actual["scores"] == pytest.approx(
        expected["scores"], abs=TOLERANCE
    )


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_vision_models_match_stock_at_two_image_sizes(name):
    stock, engine = pair(name, tf.AutoModel if "dino" in name else tf.AutoModelForImageClassification)
    processor, options = (
        tf.AutoProcessor.from_pretrained(name),
        {} if "dino" in name else {"interpolate_pos_encoding": True},
    )
    usual = processor(PHOTOS, return_tensors="pt")
    other = processor(PHOTOS[0].resize((448, 224)), do_resize=False, do_center_crop=False, return_tensors="pt")
    for batch in usual, other | options:
        assert tiny.relative_error(engine(**batch)[0], stock(**batch)[0]) < TOLERANCE


def test_the_image_pipeline_matches_stock():
    name = "google/vit-base-patch16-224"
    classifier = tf.pipeline("image-classification", name, image_processor=tf.AutoProcessor.from_pretrained(name))
    expected = classifier(PHOTOS[1])
    actual = init_inference(classifier, allow_linear=False)(PHOTOS[1])
    assert actual == [
        prediction | {"score": pytest.approx(prediction["score"], abs=TOLERANCE)} for prediction in expected
    ]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """Return synthesized speech: about 8 and 40 seconds in English, and 4 seconds in German."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng makes the speech")
    words, folder = " ".join(PASSAGES).split(), tmp_path_factory.mktemp("speech")
    utterances = [("en-us", " ".join(words[:22])), ("en-us", " ".join(words[22:135]))]
    utterances += [("de", "Guten Morgen. Wie geht es dir heute? Ich habe großen Hunger.")]
    for index, (voice, text) in enumerate(utterances):
        subprocess.run(
            ["espeak-ng", "-v", voice, "-w", folder / f"{index}.wav", "--stdin"], input=text.encode(), check=True
        )
    sounds = [read(folder / f"{index}.wav", 16000) for index in range(3)]
    assert len(sounds[1]) > 30 * 16000
    return sounds


@pytest.fixture(scope="module")
def whisper():
    name = "openai/whisper-tiny"
    return *pair(name, tf.AutoModelForSpeechSeq2Seq), tf.AutoProcessor.from_pretrained(name)


def features(processor, *sounds):
    long = {"truncation": False, "padding": "longest"} if max(map(len, sounds)) > 30 * 16000 else {}
    return processor(list(sounds), sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **long)


_LONG = {"language": "en", "return_timestamps": True}
_THRESHOLDS = {"logprob_threshold": -1.0, "compression_ratio_threshold": 1.35, "no_speech_threshold": 0.6}
WHISPER = {
    "languages are detected in a batch": ([0, 2], {}),
    "beams": ([0], {"language": "en", "num_beams": 5}),
    "translation": ([2], {"task": "translate"}),
    "timestamps with beams": ([0], _LONG | {"num_beams": 3}),
    "unequal lengths, one over 30 s": ([1, 0], _LONG | {"condition_on_prev_tokens": True}),
    "over 30 s with beams": ([1], _LONG | {"num_beams": 2}),
    # The thresholds fail the first try. With top_k=1, samples are the same from any generator.
    "temperature fallback": ([0], _LONG | _THRESHOLDS | {"logprob_threshold": 0, "temperature": (0, 0.4), "top_k": 1}),
}


@pytest.mark.parametrize(("which", "options"), WHISPER.values(), ids=WHISPER)
def test_whisper_gives_stocks_tokens_in_our_loop(which, options, whisper, speech):
    stock, engine, processor = whisper
    batch = features(processor, *(speech[index] for index in which))
    with in_loop("ours", engine.module):
        actual = engine.generate(**batch, **options)
    assert actual.shape[1] > 5 and torch.equal(actual, stock.generate(**batch, **options))


def test_whisper_matches_stock_with_a_prompt_up_to_its_last_position(whisper, speech):
    stock, engine, processor = whisper
    prompt = processor.get_prompt_ids(" ".join(PASSAGES), return_tensors="pt")[:435]
    request = features(processor, speech[0]) | {"language": "en", "prompt_ids": prompt, "min_new_tokens": 9}
    assert torch.equal(engine.generate(**request), stock.generate(**request))


@pytest.fixture(scope="module", params=["tiny", "base"])
def sized_whisper(request):
    name = f"openai/whisper-{request.param}"
    return *pair(name, tf.AutoModelForSpeechSeq2Seq), tf.AutoProcessor.from_pretrained(name)


@pytest.mark.parametrize(("which", "options"), WHISPER.values(), ids=WHISPER)
def test_whisper_word_timestamps_match_stock(which, options, sized_whisper, speech):
    stock, engine, processor = sized_whisper
    request = features(processor, *(speech[index] for index in which)) | options | {"return_token_timestamps": True}
    with in_loop("ours", engine.module):
        actual = engine.generate(**request)
    expected = stock.generate(**request)
    assert all(torch.equal(actual[name], expected[name]) for name in ("sequences", "token_timestamps"))


def test_the_example_of_word_timestamps_runs(speech, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "whisper.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    soundfile.write("speech.wav", speech[1], 16000)
    exec(page.split("```python")[1].split("```")[0], {})
    assert re.search(r"^\(3\d\.\d+, 3\d\.\d+\)  \w+", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("size", ["base", "small"])
def test_larger_whispers_match_stock(size, speech):
    stock, engine = pair(name := f"openai/whisper-{size}", tf.AutoModelForSpeechSeq2Seq)
    batch = features(tf.AutoProcessor.from_pretrained(name), speech[0])
    request = batch | {"language": "en", "return_dict_in_generate": True, "output_logits": True}
    actual, expected = engine.generate(**request), stock.generate(**request)
    assert torch.equal(actual.sequences, expected.sequences)
    assert tiny.relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE


def test_the_speech_pipeline_matches_stock(speech):
    recognizer = tf.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    requests = [(speech[0], {"return_timestamps": "word"}), (speech[1], {"chunk_length_s": 30, "batch_size": 2})]
    requests += [(speech[1], {"return_timestamps": "word"})]
    options = {"generate_kwargs": {"num_beams": 1}}
    expected = [recognizer(np.copy(sound), **arguments, **options) for sound, arguments in requests]
    engine = init_inference(recognizer, allow_linear=False)
    with in_loop("ours", recognizer.model):
        assert [engine(np.copy(sound), **arguments, **options) for sound, arguments in requests] == expected


def test_the_recipes_in_the_docs_run(speech, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("article.txt").write_text(PASSAGES[1], encoding="utf-8")
    soundfile.write("speech.wav", speech[0], 16000)
    PHOTOS[1].save("photo.jpg")
    models.model("clip").save_pretrained("clip")  # The real one is not at hand everywhere.
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    tf.CLIPProcessor(images, saved.tokenizer()).save_pretrained("clip")
    recipes = "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    exec(recipes.replace("openai/clip-vit-base-patch32", "clip"), {})
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("Das Haus ist klein.", "\nsport\n", "every morning", "[1, 384]", "tensor([[")
    )


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "openai/whisper-base"])
def test_int4_whisper_ends_on_silence_and_on_faint_noise(name):
    stock, processor = tf.AutoModelForSpeechSeq2Seq.from_pretrained(name), tf.AutoProcessor.from_pretrained(name)
    engine = from_pretrained(name, dtype="int4")
    for level in 0, 1e-4, 1e-3:
        sound = np.random.default_rng(0).normal(0, level, 3 * 16000).astype(np.float32)
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        ours, theirs = (model.generate(features, max_new_tokens=50).shape[1] for model in (engine, stock))
        assert ours <= theirs + 5 < 50
