"""Real checkpoints in fp32 against transformers' pipeline, on synthesized speech."""

import re
from pathlib import Path

import pytest
import transformers as tf
from rapidfuzz.distance import Levenshtein

from inference import Transcriber, from_pretrained

from ..serve import running
from ..tasks.test_real_weights import speech  # noqa: F401
from .files import encoded, written

pytestmark = pytest.mark.slow
WHISPER, GREEDY = "openai/whisper-tiny", {"num_beams": 1}


def pair(name):
    ours = Transcriber(from_pretrained(name, dtype="fp32"), tf.AutoProcessor.from_pretrained(name))
    return tf.pipeline("automatic-speech-recognition", name, dtype="float32"), ours


def difference(text, expected):
    ours, theirs = (re.findall(r"\w+", words.lower()) for words in (text, expected))
    return Levenshtein.distance(ours, theirs) / len(theirs)


def test_whisper_matches_the_pipeline(speech):  # noqa: F811
    stock, ours = pair(WHISPER)
    for sound, language in (speech[0], "en"), (speech[2], "de"):
        transcript = ours.transcribe(written(sound), words=True)
        segments = stock(sound.copy(), return_timestamps=True, generate_kwargs=GREEDY)["chunks"]
        words = stock(sound.copy(), return_timestamps="word", generate_kwargs=GREEDY)["chunks"]
        assert transcript.language == language
        assert [{"text": one.text, "timestamp": (one.start, one.end)} for one in transcript.segments] == segments
        assert [(one.word, one.start, one.end) for one in transcript.words] == [
            (word["text"].strip(), *word["timestamp"]) for word in words
        ]
    # The pipeline pads the last window's features with zeros, and we pad its sound, so a few words may differ.
    expected = stock(speech[1].copy(), return_timestamps=True, generate_kwargs=GREEDY)["text"]
    transcript = ours.transcribe(speech[1])
    assert transcript.segments[-1].seek and difference(transcript.text, expected) < 0.05


def test_wav2vec2_matches_the_pipeline(speech):  # noqa: F811
    stock, ours = pair("facebook/wav2vec2-base-960h")
    assert ours.transcribe(speech[0]).text == stock(speech[0].copy())["text"]
    transcript, whole = ours.transcribe(speech[1], words=True), stock(speech[1].copy())["text"]
    assert transcript.segments[-1].seek and difference(transcript.text, whole) < 0.1
    assert transcript.duration - 1 < transcript.words[-1].end <= transcript.duration


def test_parakeet_gives_the_text_of_its_own_generate(speech):  # noqa: F811
    name = "nvidia/parakeet-ctc-0.6b"
    engine, processor = from_pretrained(name, dtype="int8"), tf.AutoProcessor.from_pretrained(name)
    for sound, limit in (speech[0], 0), (speech[1], 0.05):
        transcript = Transcriber(engine, processor).transcribe(sound, words=True)
        (whole,) = processor.batch_decode(engine.generate(**processor(sound, sampling_rate=16000)))
        assert difference(transcript.text, whole) <= limit
        assert transcript.duration - 1 < transcript.words[-1].end <= transcript.duration


def test_the_examples_in_the_docs_run(speech, tmp_path, monkeypatch, capsys):  # noqa: F811
    page = (Path(__file__).parents[2] / "docs" / "transcription.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("meeting.m4a").write_bytes(encoded(speech[0], 16000, "ipod"))
    in_python, over_http = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    exec(in_python, {})
    assert "every morning" in Path("meeting.srt").read_text(encoding="utf-8")
    capsys.readouterr()
    with running.serving("openai/whisper-base", dtype="int8") as server:
        exec(over_http.replace("8000", str(server.port)).replace("openai/whisper-base", "tiny"), {})
    assert re.search(r"^\d\.\d+ \d\.\d+ morning", capsys.readouterr().out, re.MULTILINE)
