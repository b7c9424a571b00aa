"""uvicorn's HTTP protocol, with deadlines for clients that do not read and for shutdown."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

SEND_TIMEOUT_SECONDS = 15.0


def protocol_with_deadlines(shutdown_timeout: float) -> type[asyncio.Protocol]:
    """Return a protocol class for `uvicorn.Config`.

    At a deadline the connection is aborted, since closing it would wait for the client to read what is buffered. The
    app then sees a disconnect, and cancels the request.
    """

    class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _send_deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            transport.set_write_buffer_limits(0)  # Every byte that the socket does not take starts the deadline.
            super().connection_made(transport)

        def pause_writing(self) -> None:
            self._send_deadline = self.loop.call_later(SEND_TIMEOUT_SECONDS, self.transport.abort)
            super().pause_writing()

        def resume_writing(self) -> None:
            self._cancel_send_deadline()
            super().resume_writing()

        def connection_lost(self, error: Exception | None) -> None:
            self._cancel_send_deadline()
            super().connection_lost(error)

        def shutdown(self) -> None:
            self.loop.call_later(shutdown_timeout, self.transport.abort)
            super().shutdown()

        def _cancel_send_deadline(self) -> None:
            if self._send_deadline is not None:
                self._send_deadline.cancel()

    return Connection
