"""Error responses in OpenAI's format."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from ..hf.grammar import GrammarError


class RequestError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": field, "code": code}}

    @staticmethod
    def of(error: Exception) -> "RequestError":
        if isinstance(error, RequestError):
            return error
        if isinstance(error, GrammarError):
            return RequestError(400, str(error), code="invalid_schema")
        logging.getLogger("inference.serve").error("A request failed", exc_info=error)
        return RequestError(503 if isinstance(error, MemoryError) else 500, f"{type(error).__name__}: {error}")

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))


@contextmanager
def refusing(field: str | None = None) -> Iterator[None]:
    """Turn a `ValueError` into a 400 that names the field, if one is given."""
    try:
        yield
    except ValueError as error:
        raise RequestError(400, str(error), field) from None


def too_long(field: str, size: str, max_tokens: int) -> RequestError:
    message = f"'{field}' has {size}, and the model takes at most {max_tokens:,} tokens"
    return RequestError(400, message, field, "context_length_exceeded")
