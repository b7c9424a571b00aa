import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from openai.types.audio import (
    Transcription,
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
)

from inference import Transcriber

from ..serve import running
from . import models
from .files import encoded, noise, silence, written

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")
ROUTE, SOUND = "/v1/audio/transcriptions", written(noise(2.5))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serve a decoder as "tiny", and "whisper" and "ctc". `stock` has a transcriber for each unmodified model."""
    root = tmp_path_factory.mktemp("speech")
    built = {"whisper": models.whisper(), "ctc": models.ctc(root)}
    folders = {name: models.save(root / name, *parts) for name, parts in built.items()}
    with running.serving(running.save(root / "tiny", running.decoder()), others=folders) as clients:
        clients.stock = {name: Transcriber(*parts) for name, parts in built.items()}
        yield clients


def transcribe(server, file=SOUND, model="whisper", **fields):
    return server.openai.audio.transcriptions.create(file=("a.wav", file), model=model, **fields)


@pytest.mark.parametrize("model", ["whisper", "ctc"])
def test_every_format_has_what_python_gives(model, server):
    options = {"language": "de"} | ({"prompt": "Grüße <|en|>"} if model == "whisper" else {})
    file = encoded(noise(7.5), 44100, "ipod")
    expected = server.stock[model].transcribe(file, words=True, **options)
    assert Transcription.model_validate(transcribe(server, file, model, **options).to_dict(), strict=True).text
    for format in "text", "srt", "vtt":
        assert transcribe(server, file, model, response_format=format, **options) == expected.render(format)
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["segment", "word"]}
    verbose = TranscriptionVerbose.model_validate(
        transcribe(server, file, model, **fields, **options).to_dict(), strict=True
    )
    assert (verbose.text, verbose.language, verbose.duration) == (expected.text, "german", expected.duration)
    assert [word.word for word in verbose.words] == [word.word for word in expected.words]
    assert all(0 <= part.start <= part.end <= verbose.duration + 0.001 for part in verbose.words + verbose.segments)
    assert [segment.id for segment in verbose.segments] == list(range(len(expected.segments)))


def test_a_stream_has_a_delta_for_each_window(server):
    *deltas, done = (event.to_dict() for event in transcribe(server, stream=True))
    texts = [TranscriptionTextDeltaEvent.model_validate(delta, strict=True).delta for delta in deltas]
    assert len(texts) > 2 and "".join(texts).rstrip() == transcribe(server).text
    assert TranscriptionTextDoneEvent.model_validate(done, strict=True).text == transcribe(server).text


def test_a_plain_form_needs_only_the_file(server):
    blanks = {"language": "", "temperature": "", "prompt": ""}
    response = server.http.post(ROUTE, files={"file": ("no extension", SOUND)}, data=blanks)
    assert response.json() == {"text": server.stock["whisper"].transcribe(SOUND).text}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"file": b""}, "is empty"),
        ({"file": b"#EXTM3U\n#EXTINF:1,\na.mp3\n", "stream": True}, "is not WAV"),
        ({"file": silence(2.01)}, "limit of 7,200 seconds"),
        ({"model": "tiny"}, "tiny is not a model for /v1/audio/transcriptions"),
        ({"language": "fr"}, "the model knows de, en"),
        ({"temperature": 1.5}, "'temperature'"),
        ({"model": "ctc", "temperature": 0.5}, "is for Whisper"),
        ({"response_format": "diarized_json"}, "'response_format'"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"timestamp_granularities": ["letter"]}, "'timestamp_granularities.0'"),
        ({"stream": True, "response_format": "srt"}, "A stream needs"),
        ({"include": ["logprobs"]}, "'include' is not supported"),
        ({"extra_body": {str(name): 1 for name in range(40)}}, "Too many fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(fields, cause, server):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(server, **fields)


def test_bodies_that_are_no_upload_are_refused(server):
    form = {"content-type": "multipart/form-data; boundary=b"}
    for request, cause in [
        ({"json": {"file": "a.wav"}}, "must be multipart/form-data"),
        ({"content": b"--b\r\nnonsense\r\n", "headers": form}, "not valid"),
        ({"files": {"model": (None, "whisper")}}, "'file': Field required"),
        ({"files": {"file": (None, "a.wav")}}, "not its name or URL"),
        ({"files": [("file", SOUND), ("file", SOUND)]}, "Too many files"),
        ({"content": upload(SOUND).read()[:-1000], "headers": form}, "'file': Field required"),
    ]:
        response = server.http.post(ROUTE, **request)
        assert response.status_code == 400 and cause in response.json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="whisper is not a model"):
        server.openai.completions.create(model="whisper", prompt="a")


def test_damage_after_the_first_window_ends_a_stream_with_an_error(server):
    file = encoded(noise(12), 48000, "flac")
    with pytest.raises(openai.APIError, match="is damaged"):
        list(transcribe(server, file[: len(file) * 2 // 3], stream=True))


def upload(file):
    headers = {"content-type": "multipart/form-data; boundary=b"}
    return httpx.Request("POST", "http://127.0.0.1" + ROUTE, files={"file": file}, headers=headers)


@contextmanager
def held(server, monkeypatch):
    """Keep Whisper's first window at its first pause until the block ends. Yield the start of each window read."""
    reader, release, starts = server.models["whisper"].served.speech.transcriber.reader, threading.Event(), []
    read = reader.read

    def hold(window, pause):
        def wait():
            while not release.wait(0.001):
                pause()
            pause()

        starts.append((window.start, window.is_last))
        return read(window, wait)

    monkeypatch.setattr(reader, "read", hold)
    try:
        yield starts
    finally:
        release.set()


def test_neither_another_model_nor_a_short_recording_waits_for_a_long_one(server, monkeypatch):
    long, short = written(noise(8)), written(noise(0.5, seed=1))
    with ThreadPoolExecutor() as pool, held(server, monkeypatch) as starts:
        first = pool.submit(transcribe, server, long)
        running.wait_for(lambda: starts)
        second = pool.submit(transcribe, server, short)
        running.wait_for(lambda: server.load() == (2, 2))
        assert server.complete("Hi", max_tokens=3).usage.completion_tokens == 3
        assert transcribe(server, model="ctc").text
    assert [first.result().text, second.result().text] == [
        server.stock["whisper"].transcribe(x).text for x in (long, short)
    ]
    assert starts[:2] == [(0, False), (0, True)] and len(starts) > 8


def test_a_disconnect_ends_the_window_that_is_being_read(server, monkeypatch):
    request = upload(SOUND)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with ThreadPoolExecutor() as pool, held(server, monkeypatch) as starts:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"POST {ROUTE} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
            running.wait_for(lambda: starts)
        running.wait_for(lambda: server.load() == (0, 0))
        later = pool.submit(transcribe, server, written(noise(0.5)))
        running.wait_for(lambda: starts == [(0, False), (0, True)])  # It begins though the hold is still on.
    assert later.result().text
