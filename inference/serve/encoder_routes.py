"""The routes /v1/embeddings and /v1/rerank. The rest of the server uses `add` only."""

import asyncio
import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from .encoders import Encoder
from .encoding import Inputs, Row
from .errors import Refused
from .gate import Ticket
from .schemas import MOST_INPUTS, Body, Count, Some, Texts

AnyBody = TypeVar("AnyBody", bound=Body)


class EmbeddingBody(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class RerankBody(Body):
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[Some[str], Field(max_length=MOST_INPUTS)]
    top_n: Count | None = None
    return_documents: bool = False


def add(app: FastAPI, encoder: Encoder | None, name: str, check_name: Callable[[str | None], None]) -> None:
    """Adds both routes for the model called `name`. `check_name` refuses a request that names another model."""
    routes = _Routes(encoder, name, check_name)
    app.post("/v1/embeddings")(routes.embed)
    app.post("/v1/rerank")(routes.rerank)


class _Routes:
    def __init__(self, encoder: Encoder | None, name: str, check_name: Callable[[str | None], None]) -> None:
        self._encoder, self._name, self._check_name = encoder, name, check_name
        self._threads = ThreadPoolExecutor(2)

    async def embed(self, request: Request) -> Response:
        encoder, body = self._open(request, EmbeddingBody, embeds=True)
        if body.dimensions not in (None, encoder.width):
            raise Refused(400, f"'dimensions' is not supported: the model's are {encoder.width}", "dimensions")
        rows = await self._off_loop(encoder.rows, body.input)
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, body.encoding_format)}
            for index, vector in enumerate(await _results(request.state.ticket, rows))
        ]
        return JSONResponse({"object": "list", "data": data, "model": self._name, "usage": _usage(rows)})

    async def rerank(self, request: Request) -> Response:
        encoder, body = self._open(request, RerankBody, embeds=False)
        rows = await self._off_loop(encoder.pairs, body.query, body.documents)
        scores = [float(score) for (score,) in await _results(request.state.ticket, rows)]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n]
        ]
        return JSONResponse({"results": results, "model": self._name, "usage": _usage(rows)})

    def _open(self, request: Request, kind: type[AnyBody], embeds: bool) -> tuple[Encoder, AnyBody]:
        if self._encoder is None or bool(self._encoder.pooling) != embeds:
            raise Refused(400, f"{self._name} is not a model for {request.url.path}", "model")
        body = kind.parse(request.state.ticket.body)
        self._check_name(body.model)
        return self._encoder, body

    async def _off_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


async def _results(ticket: Ticket, rows: list[Row]) -> list[np.ndarray]:
    ticket.submit([Inputs(rows)])
    results = dict([(await ticket.next_event())[1] for _ in rows])
    return [results[index] for index in range(len(rows))]


def _encoded(vector: np.ndarray, form: str) -> Any:
    return vector.tolist() if form == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _usage(rows: list[Row]) -> dict[str, int]:
    return dict.fromkeys(["prompt_tokens", "total_tokens"], sum(len(row["input_ids"]) for row in rows))
