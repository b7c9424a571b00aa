"""Serializes a large answer a little at a time. One call of `json.dumps` would hold the GIL until it was done."""

import json
from collections.abc import AsyncIterator, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pydantic_core
from fastapi import Response
from fastapi.responses import StreamingResponse

_CHUNK_CHARACTERS = 1 << 16


def json_chunks(document: Any, prefix: str = "", suffix: str = "") -> Iterator[str]:
    """Yield the document as JSON between `prefix` and `suffix`, in chunks of about 64 KiB.

    An iterator in the document is written as a list, one item at a time. An array of finite numbers is a list too.
    Neither may stand inside a real list.
    """
    chunk, size = [prefix], 0
    for fragment in _fragments(document):
        if size >= _CHUNK_CHARACTERS:
            yield "".join(chunk)
            chunk, size = [], 0
        chunk.append(fragment)
        size += len(fragment)
    yield "".join(chunk) + suffix


def json_response(document: Any) -> Response:
    """Return a plain response if the document fits one chunk, or else a stream, whose chunks Starlette serializes on a
    thread as they are sent."""
    chunks = json_chunks(document)
    first, second = next(chunks), next(chunks, None)
    if second is None:
        return Response(first, media_type="application/json")
    return StreamingResponse(chain([first, second], chunks), media_type="application/json")


def event_stream(events: AsyncIterator[str]) -> Response:
    """Return a response that sends the text of server-sent events as it comes."""
    return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")


def _fragments(value: Any) -> Iterator[str]:
    if _is_iterator(value):
        yield "["
        for index, item in enumerate(value):
            yield ", " * (index > 0)
            yield from _fragments(item)
        yield "]"
    elif isinstance(value, np.ndarray):
        yield pydantic_core.to_json(value.tolist()).decode()  # It writes floats several times as fast as `json`.
    elif _holds_iterator(value):
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from _fragments(item)
        yield "}"
    else:
        yield json.dumps(value)


def _holds_iterator(value: Any) -> bool:
    return isinstance(value, dict) and any(
        isinstance(item, np.ndarray) or _is_iterator(item) or _holds_iterator(item) for item in value.values()
    )


def _is_iterator(value: Any) -> bool:
    return hasattr(value, "__next__")  # `isinstance` with the abstract class takes several times as long.
