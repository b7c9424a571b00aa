"""The route /v1/responses: runs a chat completion, and turns its pieces into the items and events of a response."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator

from fastapi import FastAPI, Request, Response

from ..hf.replies import ReplyDelta
from . import chat
from .errors import RequestError
from .executor import in_executor
from .json_chunks import event_stream, json_chunks, json_response
from .responses_body import Json, ResponsesBody, with_own_names

_TEXT_KINDS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}
_EMPTY_ITEMS: dict[str, tuple[str, Json]] = {
    "reasoning": ("rs", {"summary": [], "content": []}),
    "message": ("msg", {"role": "assistant", "content": []}),
    "function_call": ("fc", {"arguments": ""}),
}
"""For each type of item, the prefix of its id and its fields before it has any text."""


def add(app: FastAPI) -> None:
    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        ticket = request.state.ticket
        body = await ticket.parse(ResponsesBody)
        try:
            answer = await chat.start(ticket, await in_executor(body.as_chat))
        except RequestError as error:
            raise with_own_names(error) from None
        events = _events(answer, await in_executor(body.settings) | {"model": ticket.model.name})
        if body.stream:
            return event_stream(_server_sent(events))
        async for event in events:
            last = event
        return await in_executor(json_response, last["response"])


async def _server_sent(events: AsyncIterator[Json]) -> AsyncIterator[str]:
    number = 0

    def chunks(event: Json) -> Iterator[str]:
        return json_chunks(event | {"sequence_number": number}, f"event: {event['type']}\ndata: ", "\n\n")

    try:
        async for event in events:
            for chunk in chunks(event):
                yield chunk
                await asyncio.sleep(0)  # Sending does not yield to other requests while the socket has room.
            number += 1
    except Exception as error:
        body = RequestError.of(error).body  # The client raises an exception only if the event has the key "error".
        yield "".join(chunks(body["error"] | body | {"type": "error"}))


async def _events(answer: chat.ChatAnswer, settings: Json) -> AsyncIterator[Json]:
    """Yield the events of a response. The last one holds all of it."""
    response = settings | {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
    response |= {"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.in_progress", "response": response}

    output, reasoning_tokens, is_cut = _Output(), 0, False
    async for piece in answer.pieces():
        if piece.delta.reasoning:
            reasoning_tokens = answer.usage()["completion_tokens"]
        is_cut = piece.finish_reason == "length"
        for event in output.add(piece.delta):
            yield event
    status = "incomplete" if is_cut else "completed"
    for event in output.finish(status):
        yield event
    ending = {"incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {"completed_at": int(time.time())}
    result = {"status": status, "output": output.items, "usage": _usage(answer.usage(), reasoning_tokens), **ending}
    yield {"type": f"response.{status}", "response": response | result}


def _usage(usage: Json, reasoning_tokens: int) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage["total_tokens"],
    }


class _Output:
    """The items of a response. One is open at a time, and each method yields the events of what it changes."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._open: Json = {}
        self._texts: list[str] = []

    def add(self, delta: ReplyDelta) -> Iterator[Json]:
        for kind, text in ("reasoning", delta.reasoning), ("message", delta.content):
            if text:
                if self._open.get("type") != kind:
                    yield from self._begin(kind)
                yield self._extend(text)
        for call in delta.tool_calls:
            if call.id is not None:
                yield from self._begin("function_call", call_id=call.id, name=call.name)
            if call.arguments:
                yield self._extend(call.arguments)

    def finish(self, status: str) -> Iterator[Json]:
        if not self._open:
            yield from self._begin("message")
        yield from self._close(status)

    def _begin(self, kind: str, **fields: str | None) -> Iterator[Json]:
        if self._open:
            yield from self._close("completed")
        prefix, empty = _EMPTY_ITEMS[kind]
        self._open, self._texts = {"id": _new_id(prefix), "type": kind, "status": "in_progress"} | empty | fields, []
        yield {"type": "response.output_item.added", "output_index": len(self.items), "item": self._open}
        if kind != "function_call":
            yield self._event("content_part.added", part=self._part(""))

    def _extend(self, text: str) -> Json:
        self._texts.append(text)
        return self._text_event("delta", delta=text)

    def _close(self, status: str) -> Iterator[Json]:
        text = "".join(self._texts)
        if self._open["type"] == "function_call":
            yield self._text_event("done", arguments=text, name=self._open["name"])
            item = self._open | {"status": status, "arguments": text}
        else:
            yield self._text_event("done", text=text)
            yield self._event("content_part.done", part=self._part(text))
            item = self._open | {"status": status, "content": [self._part(text)]}
        yield {"type": "response.output_item.done", "output_index": len(self.items), "item": item}
        self.items.append(item)

    def _part(self, text: str) -> Json:
        kind = _TEXT_KINDS[self._open["type"]]
        return {"type": kind, "text": text} | ({"annotations": [], "logprobs": []} if kind == "output_text" else {})

    def _text_event(self, stage: str, **fields: str) -> Json:
        kind = _TEXT_KINDS[self._open["type"]]
        return self._event(f"{kind}.{stage}", **fields) | ({"logprobs": []} if kind == "output_text" else {})

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._open["id"], "output_index": len(self.items)}
        return {"type": f"response.{name}", **place, **fields} | (
            {"content_index": 0} if "content" in self._open else {}
        )


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
