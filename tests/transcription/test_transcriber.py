import copy
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf

from inference import init_inference
from inference.hf.transcription import whisper as whisper_reader
from inference.hf.transcription.transcriber import Transcriber
from inference.hf.transcription.transcript import Segment, Transcript
from inference.hf.transcription.windows import Window

from .. import tiny
from ..hf.test_generate import in_loop
from . import models
from .files import noise, written

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


@pytest.fixture(scope="module")
def whisper():
    stock, processor = models.whisper()
    engine = init_inference(copy.deepcopy(stock), allow_linear=False)
    return SimpleNamespace(stock=stock, processor=processor, engine=engine, ours=Transcriber(engine, processor))


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    return models.ctc(tmp_path_factory.mktemp("ctc"))


def features(whisper, samples):
    return whisper.processor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)


@pytest.mark.parametrize("options", [{}, {"language": "German", "prompt": "Guten Tag"}])
def test_each_window_has_stocks_segments_and_begins_where_stock_would_go_on(options, whisper):
    samples = noise(3.3)
    with in_loop("ours", whisper.engine.module):
        transcript = whisper.ours.transcribe(written(samples), **options)
    request = {"return_timestamps": True, "return_segments": True, "language": transcript.language}
    if options:
        request["prompt_ids"] = whisper.processor.get_prompt_ids(options["prompt"], return_tensors="pt")
    else:
        detected = whisper.stock.detect_language(features(whisper, samples[:16000]).input_features)
        assert detected == models.IDS[transcript.language]

    expected, seek, seeks = [], 0, []
    while seek * 160 < len(samples):
        seeks.append(seek)
        progress, window = [], samples[seek * 160 :][:16000]
        (segments,) = whisper.stock.generate(
            **features(whisper, window), **request, monitor_progress=lambda at, to=progress: to.append(int(at[0, 0]))
        )["segments"]
        for segment in (segment for segment in segments if segment["result"] is segments[0]["result"]):
            start, end = (round(min(seek / 100 + float(segment[name]), 3.3), 3) for name in ("start", "end"))
            text = whisper.processor.decode(segment["tokens"], skip_special_tokens=True)
            expected += [(start, end, text, seek)] if text.strip() and start < end else []
        seek += progress[1] if progress[1:] else 100
    assert any(step < 100 for step in np.diff(seeks)) and len(expected) > 3 and transcript.duration == 3.3
    assert [(segment.start, segment.end, segment.text, segment.seek) for segment in transcript.segments] == expected


def test_a_segments_scores_are_stocks(whisper):
    samples, stock = noise(1), whisper.stock
    segment = whisper.ours.transcribe(samples, language="en").segments[0]
    request = {"return_timestamps": True, "force_unique_generate_call": True, "language": "en"}
    output = stock.generate(**features(whisper, samples), **request, return_dict_in_generate=True, output_scores=True)
    logprobs = stock.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    assert segment.avg_logprob == pytest.approx(float(logprobs.mean()), abs=1e-3) and segment.avg_logprob < -0.01
    logits = stock(features(whisper, samples).input_features, decoder_input_ids=output.sequences).logits
    assert segment.no_speech_prob == pytest.approx(float(logits[0, 0].softmax(0)[models.IDS["nospeech"]]), 1e-2, 0)


def test_a_doubtful_window_is_tried_hotter_unless_nobody_speaks_or_a_temperature_was_given(whisper, monkeypatch):
    def temperatures(**options):
        window = Window(noise(1), 0, True, whisper.ours.check(**options))
        with mock.patch.object(reader, "_attempt", wraps=reader._attempt) as attempt:
            segments = reader.read(window, lambda: None).segments
        return [call.args[2] for call in attempt.call_args_list], {segment.temperature for segment in segments}

    torch.manual_seed(0)
    reader = whisper.ours.reader
    assert temperatures() == ([0], {0})
    for name in "_MAX_COMPRESSION_RATIO", "_MIN_LOGPROB":
        monkeypatch.undo()
        monkeypatch.setattr(whisper_reader, name, 1e-9)
        assert temperatures() == ([0, 0.2, 0.4, 0.6, 0.8, 1], {1})
    assert temperatures(temperature=0.5) == ([0.5], {0.5})
    monkeypatch.setattr(whisper_reader, "_MAX_NO_SPEECH_PROB", -1)
    assert temperatures() == ([0], set())


def test_silence_has_no_words_and_does_not_settle_the_language(whisper):
    assert whisper.ours.transcribe(np.zeros(20000), words=True) == Transcript(None, 1.25, [], [])
    late, early = (whisper.ours.transcribe(np.pad(noise(1), (size, 0))) for size in (32000, 0))
    assert (late.text, late.language) == (early.text, early.language)
    assert late.segments[0].start == pytest.approx(early.segments[0].start + 2)


def test_a_prompt_stays_text_and_keeps_its_end(whisper):
    first, *ids = whisper.ours.check(prompt="<|de|><|0.02|>").prompt_ids
    assert first == models.IDS["startofprev"] and max(ids) < 256
    assert whisper.processor.tokenizer.backend_tokenizer.decode(ids) == " <|de|><|0.02|>"
    long = "a" * 100 + "the end"
    assert whisper.processor.decode(whisper.ours.check(prompt=long).prompt_ids[1:]) == long[-19:]
    assert whisper.ours.transcribe(noise(1), prompt=long).text


@pytest.mark.parametrize(
    ("audio", "options", "cause"),
    [
        (noise(1), {"language": "fr"}, "'fr', and the model knows en, de"),
        (noise(1), {"temperature": float("nan")}, "from 0 to 1"),
        (noise(1), {"prompt": "a" * 10_001}, "limit is 10,000"),
        (noise(1), {"prompt": "\ud800"}, "surrogate"),
        (np.zeros((2, 100)), {}, "one dimension"),
        (np.zeros(100, np.int16), {}, "floats"),
        (written(noise(2)), {"max_seconds": 1}, "longer than the limit of 1 seconds"),
    ],
    ids=range(7),
)
def test_mistakes_are_named(audio, options, cause, whisper):
    with pytest.raises(ValueError, match=cause):
        whisper.ours.transcribe(audio, **options)


def test_an_english_only_whisper_has_no_language_token():
    stock, processor = models.whisper()
    stock.generation_config.is_multilingual = False
    del stock.generation_config.lang_to_id, stock.generation_config.task_to_id
    transcriber = Transcriber(stock, processor)
    transcript = transcriber.transcribe(noise(1), language="en")
    assert transcript.text and transcript == transcriber.transcribe(noise(1)) and transcript.language == "en"
    with pytest.raises(ValueError, match=r"the model knows en$"):
        transcriber.check("de")


def test_a_tuned_whisper_defaults_to_the_language_of_its_config():
    stock, processor = models.whisper()
    for name, code in ("german", "de"), ("<|en|>", "en"):
        stock.generation_config.language = name
        assert Transcriber(stock, processor).transcribe(noise(0.5)).language == code


def test_other_models_and_options_that_ctc_cannot_follow_are_refused(ctc):
    with pytest.raises(ValueError, match="not a LlamaForCausalLM"):
        Transcriber(tiny.model("llama"), ctc[1])
    with pytest.raises(ValueError, match="a feature extractor and a tokenizer"):
        Transcriber(ctc[0], ctc[1].tokenizer)
    with pytest.raises(ValueError, match="'prompt' is for Whisper"):
        Transcriber(*ctc).check(prompt="Hello")


def test_ctc_words_and_times_are_the_stock_pipelines(ctc):
    stock, processor = ctc
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    expected = tf.pipeline("automatic-speech-recognition", stock, **parts)(noise(3), return_timestamps="word")["chunks"]
    transcriber = Transcriber(init_inference(copy.deepcopy(stock), allow_linear=False), processor)
    words = transcriber.transcribe(noise(3), words=True).words
    assert len(words) > 5 and [{"text": word.word, "timestamp": (word.start, word.end)} for word in words] == expected
    assert transcriber.transcribe(noise(0.001)).duration == 0.001


@pytest.mark.parametrize("seed", range(8))
def test_ctc_windows_neither_lose_nor_repeat_a_word(seed, ctc, monkeypatch):
    """The samples spell the frames' tokens. Every other window hears them a frame late, and all mishear their edges."""
    (stock, processor), generator, calls = ctc, np.random.default_rng(seed), []

    def forward(input_values):
        calls.append(None)
        tokens = input_values[0, ::320].long().roll(len(calls) % 2)
        tokens[:3] = tokens[-3:] = 0
        return SimpleNamespace(logits=torch.nn.functional.one_hot(tokens, 32)[None].float())

    monkeypatch.setattr(stock, "forward", forward)
    monkeypatch.setattr(processor.feature_extractor, "do_normalize", False)
    runs = generator.choice([0, 4, 5, 6, 7], size := generator.integers(600, 3000), p=[0.2, 0.2, 0.2, 0.2, 0.2])
    frames = np.pad(np.repeat(runs, np.where((runs == 4) & (generator.random(size) < 0.02), 500, 2)), 5)
    transcript = Transcriber(stock, processor).transcribe(np.repeat(frames, 320).astype(float), words=True)
    expected = processor.tokenizer.decode(frames, output_word_offsets=True).word_offsets
    assert transcript.text.split() == [word.word for word in transcript.words] == [word["word"] for word in expected]
    starts = [word["start_offset"] / 50 for word in expected]
    assert [word.start for word in transcript.words] == pytest.approx(starts, abs=0.021)
    assert all(
        one.end <= other.start < other.end <= other.start + 7.001 for one, other in pairwise(transcript.segments)
    )


def test_text_stays_text_in_subtitles():
    scores = [], 0, 0.0, 0.0, 1.0, 0.0
    texts = {(0.0, 59.9996): " a --> <i>b</i> & {\\an8}\n\n2\r\nc", (3661.5, 36000.25): " é"}
    transcript = Transcript("en", 36001, [Segment(*times, text, *scores) for times, text in texts.items()])
    assert transcript.render("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na --&gt; &lt;i&gt;b&lt;/i&gt; &amp; {\\an8} 2 c\n\n"
        "01:01:01.500 --> 10:00:00.250\né\n\n"
    )
    srt = transcript.render("srt")
    assert srt.count("-->") == 2 and "<i" not in srt and "{\\" not in srt
    assert srt.replace("\u2060", "") == (
        "1\n00:00:00,000 --> 00:01:00,000\na --> <i>b</i> & {\\an8} 2 c\n\n2\n01:01:01,500 --> 10:00:00,250\né\n\n"
    )
    with pytest.raises(ValueError, match="one of json, text, srt"):
        transcript.render("tsv")
