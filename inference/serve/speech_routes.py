"""The route /v1/audio/transcriptions. A request holds its file and one decoded window, however long its sound is."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field, Strict
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ..hf.transcription.transcript import Format, Transcript
from ..hf.transcription.windows import Recording, Window
from .errors import RequestError, refusing
from .executor import in_executor
from .gate import MAX_MEDIA_BODY_BYTES, Ticket
from .json_chunks import event_stream
from .schemas import Body

MAX_SECONDS = 2 * 3600
_MAX_FIELDS, _CHUNK_BYTES = 32, 64 << 10
_MEDIA_TYPES = {"json": "application/json", "verbose_json": "application/json", "vtt": "text/vtt"}


class TranscriptionBody(Body):
    file: bytes
    language: Annotated[str, Field(max_length=64)] | None = None
    prompt: str | None = None
    response_format: Format = "json"
    temperature: Annotated[float, Strict(False), Field(ge=0, le=1)] = 0.0
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    stream: Annotated[bool, Strict(False)] = False


def add(app: FastAPI) -> None:
    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        ticket: Ticket = request.state.ticket
        body = TranscriptionBody.of(await _form_fields(request))
        recording = await _start(ticket, body)
        # The first window is decoded before a stream begins, so that a bad file gets its status.
        texts = _run(ticket, recording, await _next_window(recording))
        if body.stream:
            events = _events(texts, recording.transcript)
            return event_stream(events)
        async for _ in texts:
            pass
        content = await in_executor(recording.transcript.render, body.response_format)
        return Response(content, media_type=_MEDIA_TYPES.get(body.response_format, "text/plain"))


async def _form_fields(request: Request) -> dict[str, Any]:
    """Return the form's fields, and take its body from the ticket. An empty field counts as absent."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError(400, "The body must be multipart/form-data, with the sound as its 'file'")
    ticket = request.state.ticket
    parser = MultiPartParser(request.headers, _chunks(ticket.body), max_files=1, max_fields=_MAX_FIELDS)
    parser.spool_max_size, ticket.body = MAX_MEDIA_BODY_BYTES, b""  # Nothing is written to disk.
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise RequestError(400, f"The form is not valid: {error.message}") from None
    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            fields[name] = await value.read()
        elif name == "file":
            raise RequestError(400, "'file' must be an uploaded file, not its name or URL", "file")
        elif name.removesuffix("[]") == "timestamp_granularities":
            fields.setdefault("timestamp_granularities", []).append(value)
        else:
            fields[name.removesuffix("[]")] = value or None
    await form.close()
    return fields


async def _chunks(body: bytes) -> AsyncGenerator[bytes, None]:
    """The parser runs on the event loop, so other requests get a turn after each chunk."""
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]
        await asyncio.sleep(0)


async def _start(ticket: Ticket, body: TranscriptionBody) -> Recording:
    speech = ticket.choose_model(body.model, "transcribe").speech
    assert speech is not None
    words = "word" in body.timestamp_granularities
    if words and body.response_format != "verbose_json":
        raise RequestError(400, "Word times need the response_format 'verbose_json'", "timestamp_granularities")
    if body.stream and body.response_format not in ("json", "text"):
        raise RequestError(400, "A stream needs the response_format 'json' or 'text'", "stream")
    with refusing():
        options = await in_executor(speech.transcriber.check, body.language, body.prompt, body.temperature, words)
    return speech.transcriber.start(body.file, options, MAX_SECONDS)


async def _next_window(recording: Recording) -> Window | None:
    with refusing("file"):
        return await asyncio.to_thread(recording.next_window)  # Decoding must not hold up the threads that tokenize.


async def _run(ticket: Ticket, recording: Recording, window: Window | None) -> AsyncIterator[str]:
    """Have the model read each window from this one on, and yield its text."""
    tokens = 0
    while window is not None:
        ticket.submit(window)
        reading = await ticket.next_event()
        recording.add(reading)
        tokens += sum(len(segment.tokens) for segment in reading.segments)
        ticket.count_tokens(len(window.options.prompt_ids), tokens)
        yield "".join(segment.text for segment in reading.segments)
        window = await _next_window(recording)


async def _events(texts: AsyncIterator[str], transcript: Transcript) -> AsyncIterator[str]:
    def event(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    has_begun = False
    try:
        async for text in texts:
            if delta := text if has_begun else text.lstrip():
                has_begun = True
                yield event({"type": "transcript.text.delta", "delta": delta})
        yield event({"type": "transcript.text.done", "text": transcript.text})
    except RequestError as error:
        yield event(error.body)
