"""Checks every request's API key and body size, and the queue's length. When a request ends, so does its job."""

import asyncio
import hmac
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import RequestError
from .worker import Worker

MAX_BODY_BYTES = 4 << 20
_UPLOAD_SECONDS = 60


class Queue:
    """Limits the work in the server. Each request whose body has arrived takes one slot for each of its choices."""

    def __init__(self, worker: Worker, capacity: int) -> None:
        self.worker, self.capacity, self.taken = worker, capacity, 0


class Ticket:
    """One request's body, its slots in the queue, and its job."""

    def __init__(self, queue: Queue) -> None:
        self.body = b""
        self._queue, self._slots = queue, 0
        self._key: int | None = None
        self._events: asyncio.Queue[Any] = asyncio.Queue()

    def reserve(self, slots: int) -> None:
        """Hold this many slots in all, or refuse the request."""
        queue = self._queue
        if slots > queue.capacity:
            raise RequestError(
                400, f"The request asks for {slots:,} choices, and the queue holds {queue.capacity:,}", "n"
            )
        if queue.taken + slots - self._slots > queue.capacity:
            raise RequestError(429, "The server's queue is full: try again shortly", code="queue_full")
        queue.taken += slots - self._slots
        self._slots = slots

    def submit(self, job: Any) -> None:
        loop, events = asyncio.get_running_loop(), self._events

        def listen(event: Any) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._key = self._queue.worker.submit(job, listen)

    async def next_event(self) -> Any:
        """Return the job's next result, or raise the error that ended it."""
        if not self._events.empty():
            await asyncio.sleep(0)  # `get` would not yield, and a backlog must not hold up other requests.
        event = await self._events.get()
        if isinstance(event, Exception):
            raise RequestError.of(event)
        return event

    def stop_choice(self, index: int) -> None:
        assert self._key is not None
        self._queue.worker.stop_choice(self._key, index)

    def close(self) -> None:
        if self._key is not None:
            self._queue.worker.close(self._key)
        self._queue.taken -= self._slots


class Gate:
    """ASGI middleware. A route finds its ticket in `request.state`."""

    def __init__(self, app: ASGIApp, queue: Queue, api_key: str | None) -> None:
        self._app, self._queue, self._key = app, queue, api_key and api_key.encode()
        self._uploading = 0
        """The bytes of all the bodies that are still arriving."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        ticket, headers = Ticket(self._queue), Headers(scope=scope)
        try:
            self._check_key(headers)
            ticket.body = await self._receive_body(headers, receive)
            if scope["method"] == "POST":
                ticket.reserve(1)
            await self._until_disconnect(scope | {"state": {"ticket": ticket}}, receive, send)  # type: ignore[operator]
        except RequestError as refusal:
            await refusal.response()(scope, receive, send)
        finally:
            ticket.close()

    def _check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._key)):
            raise RequestError(401, "The API key is missing or wrong", code="invalid_api_key")

    async def _until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After the body, the only message that can come is that the client has gone."""
        never = asyncio.get_running_loop().create_future
        answer, gone = asyncio.ensure_future(self._app(scope, never, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            gone.cancel()

    async def _receive_body(self, headers: Headers, receive: Receive) -> bytes:
        """An upload takes no slot in the queue, so an idle one keeps nobody out. Its bytes have a budget instead."""
        too_large = RequestError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB", code="request_too_large")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                while more:
                    message = await receive()
                    if message["type"] != "http.request":
                        raise RequestError(400, "The client left before its body was whole")
                    chunk, more = message.get("body", b""), message.get("more_body", False)
                    body += chunk
                    self._uploading += len(chunk)
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
                    if more and self._uploading > self._queue.capacity * MAX_BODY_BYTES:
                        raise RequestError(429, "The server has too many uploads: try again shortly", code="queue_full")
        except TimeoutError:
            raise RequestError(408, f"The body did not arrive within {_UPLOAD_SECONDS} s") from None
        finally:
            self._uploading -= len(body)
        return bytes(body)
