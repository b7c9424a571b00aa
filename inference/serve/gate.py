"""Checks every request's API key and body size, and the queue's length. When a request ends, so does its job."""

import asyncio
import hmac
from collections.abc import Mapping
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import RequestError
from .executor import in_executor
from .metrics import CLIENT_LEFT, Metrics, RequestRecord
from .models import Model, Models
from .schemas import Body
from .served import Served, Task

MAX_BODY_BYTES = 4 << 20
MAX_MEDIA_BODY_BYTES = 32 << 20
"""The limit on a route that takes images or sound."""
_SMALL_BODY_BYTES = 2048
_UPLOAD_SECONDS = 60
AnyBody = TypeVar("AnyBody", bound=Body)


class Queue:
    """Limits the work in the server. A request whose body has arrived takes one slot for each of its choices, or for
    each `MAX_BODY_BYTES` of its body if that is more."""

    def __init__(self, models: Models, capacity: int) -> None:
        self.models, self.worker, self.capacity, self.taken = models, models.worker, capacity, 0


class Ticket:
    """One request's body, its slots in the queue, its model and its job."""

    model: Model

    def __init__(self, queue: Queue, route: str) -> None:
        self.body, self.record = b"", RequestRecord(route)
        self._queue, self._slots = queue, 0
        self._key: int | None = None
        self._events: asyncio.Queue[Any] = asyncio.Queue()

    @property
    def is_small(self) -> bool:
        """Whether the body is small enough to be parsed on the event loop."""
        return len(self.body) <= _SMALL_BODY_BYTES

    async def parse(self, body_class: type[AnyBody]) -> AnyBody:
        return await in_executor(body_class.parse, self.body, unless=self.is_small)

    def choose_model(self, name: str | None, task: Task) -> Served:
        """Return the model that the request names, or refuse the request. Its jobs then go to that model."""
        self.model = self._queue.models.choose(name, task, self.record.route)
        self.record.model = self.model.name
        return self.model.served

    def count_tokens(self, prompt: int, completion: int = 0) -> None:
        """Set the totals for the log and the metrics."""
        self.record.prompt_tokens, self.record.completion_tokens = prompt, completion

    def reserve(self, slots: int) -> None:
        """Hold at least this many slots in all, or refuse the request."""
        queue, slots = self._queue, max(slots, self._slots)
        if slots > queue.capacity:
            raise RequestError(
                400, f"The request asks for {slots:,} choices, and the queue holds {queue.capacity:,}", "n"
            )
        if queue.taken + slots - self._slots > queue.capacity:
            raise RequestError(429, "The server's queue is full: try again shortly", code="queue_full")
        queue.taken += slots - self._slots
        self._slots = slots

    def reserve_bytes(self, size: int) -> None:
        self.reserve(min(max(-(-size // MAX_BODY_BYTES), 1), self._queue.capacity))

    def submit(self, job: Any) -> None:
        """Start a job, in place of the request's last one."""
        self._close_job()
        self._events = asyncio.Queue()
        loop, events = asyncio.get_running_loop(), self._events

        def listen(event: Any) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._key = self._queue.worker.submit(self.model.served.services[type(job)], job, listen)

    async def next_event(self) -> Any:
        """Return the job's next result, or raise the error that ended it."""
        if not self._events.empty():
            await asyncio.sleep(0)  # `get` would not yield, and a backlog must not hold up other requests.
        event = await self._events.get()
        if isinstance(event, Exception):
            error = RequestError.of(event)
            self.record.status = error.status  # A stream has sent its 200 already.
            raise error
        return event

    async def results(self, count: int) -> list[Any]:
        """Return all the events of a job that has this many."""
        events = [await self.next_event() for _ in range(count)]
        self._close_job(is_finished=True)
        return events

    def stop_choice(self, index: int) -> None:
        assert self._key is not None
        self._queue.worker.stop_choice(self._key, index)

    def close(self) -> None:
        self._close_job()
        self._queue.taken -= self._slots

    def _close_job(self, is_finished: bool = False) -> None:
        if self._key is not None:
            self._queue.worker.close(self._key, is_finished)


class Gate:
    """ASGI middleware. A route finds its ticket in `request.state`."""

    def __init__(
        self, app: ASGIApp, queue: Queue, metrics: Metrics, api_key: str | None, routes: Mapping[str, bool]
    ) -> None:
        """`routes` tells for each path whether it takes images or sound."""
        self._app, self._queue, self._metrics, self._routes = app, queue, metrics, routes
        self._key = api_key and api_key.encode()
        self._uploading = 0
        """The bytes of all the bodies that are still arriving."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        route = scope["path"] if scope["path"] in self._routes else "other"  # Any other path is the client's text.
        ticket, headers, status = Ticket(self._queue, route), Headers(scope=scope), 0

        async def send_and_record(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and ticket.record.status == CLIENT_LEFT:
                ticket.record.status = status
            await send(message)

        try:
            self._check_key(headers)
            limit = MAX_MEDIA_BODY_BYTES if self._routes.get(route) else MAX_BODY_BYTES
            ticket.body = await self._receive_body(headers, receive, limit)
            if scope["method"] == "POST":
                ticket.reserve_bytes(len(ticket.body))
            await self._until_disconnect({**scope, "state": {"ticket": ticket}}, receive, send_and_record)
        except Exception as error:
            if status:
                raise
            await RequestError.of(error).response()(scope, receive, send_and_record)
        finally:
            ticket.close()
            if route != "/metrics" or status != 200:
                self._metrics.report(ticket.record)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._key)):
            raise RequestError(401, "The API key is missing or wrong", code="invalid_api_key")

    async def _until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After the body, the only message that can come is that the client has gone."""
        loop, cancellation = asyncio.get_running_loop(), asyncio.timeout(None)

        async def cancel_when_gone() -> None:
            await receive()
            cancellation.reschedule(0)

        try:
            async with cancellation:  # The app runs in this task, which saves several turns of the event loop.
                watcher = loop.create_task(cancel_when_gone())
                try:
                    await self._app(scope, loop.create_future, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not cancellation.expired():
                raise

    async def _receive_body(self, headers: Headers, receive: Receive, limit: int) -> bytes:
        """An upload takes no slot in the queue, so an idle one keeps nobody out. Its bytes have a budget instead."""
        too_large = RequestError(413, f"The body is larger than {limit >> 20} MiB", code="request_too_large")
        if int(headers.get("content-length", 0)) > limit:
            raise too_large
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                while more:
                    message = await receive()
                    if message["type"] != "http.request":
                        raise RequestError(CLIENT_LEFT, "The client left before its body was whole")
                    chunk, more = message.get("body", b""), message.get("more_body", False)
                    body += chunk
                    self._uploading += len(chunk)
                    if len(body) > limit:
                        raise too_large
                    if more and self._uploading > max(self._queue.capacity * MAX_BODY_BYTES, limit):
                        raise RequestError(429, "The server has too many uploads: try again shortly", code="queue_full")
        except TimeoutError:
            raise RequestError(408, f"The body did not arrive within {_UPLOAD_SECONDS} s") from None
        finally:
            self._uploading -= len(body)
        return bytes(body)
