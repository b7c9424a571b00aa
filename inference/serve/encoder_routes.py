"""The routes /v1/embeddings and /v1/rerank. The rest of the server uses only `add`."""

import asyncio
import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from fastapi import FastAPI, Request, Response
from pydantic import Field

from .encoding import Inputs, Row
from .errors import RequestError
from .gate import Ticket
from .json_chunks import json_response
from .schemas import MAX_INPUTS, Body, Count, NonEmptyList, Texts, as_prompt_list
from .served import Task

INPUTS_PER_TURN = 16  # Requests take turns on one thread, so a large one delays a small one only by this many inputs.
AnyBody = TypeVar("AnyBody", bound=Body)


class EmbeddingBody(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    # These two are not OpenAI's.
    prompt_name: str | None = None
    trust_token_ids: bool = False


class RerankBody(Body):
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[NonEmptyList[str], Field(max_length=MAX_INPUTS)]
    top_n: Count | None = None
    return_documents: bool = False
    prompt_name: str | None = None


def add(app: FastAPI) -> None:
    routes = _Routes()
    app.post("/v1/embeddings")(routes.embed)
    app.post("/v1/rerank")(routes.rerank)


class _Routes:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)  # One, since a call changes the tokenizer's settings.

    async def embed(self, request: Request) -> Response:
        embedder, body = await self._open(request, "embed", EmbeddingBody)
        if body.dimensions not in (None, embedder.dimensions):
            raise RequestError(
                400, f"'dimensions' is not supported: the model's are {embedder.dimensions}", "dimensions"
            )
        if len(items := as_prompt_list(body.input)) > MAX_INPUTS:
            raise RequestError(400, f"'input' has {len(items):,} items, and the limit is {MAX_INPUTS:,}", "input")
        prompt = embedder.prompt(body.prompt_name)
        rows = await self._tokenize(lambda item: embedder.row(item, prompt, body.trust_token_ids), items)
        vectors = await _run(request.state.ticket, rows)
        data = (
            {"object": "embedding", "index": index, "embedding": _encode(vector, body.encoding_format)}
            for index, vector in enumerate(vectors)
        )
        return await self._respond(request.state.ticket, {"object": "list", "data": data}, rows)

    async def rerank(self, request: Request) -> Response:
        reranker, body = await self._open(request, "rerank", RerankBody)
        prompt = reranker.prompt(body.prompt_name)
        rows = await self._tokenize(lambda document: reranker.row(body.query, document, prompt), body.documents)
        logits = np.concatenate(await _run(request.state.ticket, rows))
        # The order comes from the logits, because the sigmoid of a large logit rounds to 1.
        ranking = np.argsort(-logits, kind="stable").tolist()[: body.top_n]
        scores = torch.from_numpy(logits).double().sigmoid().tolist()
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in ranking
        )
        return await self._respond(request.state.ticket, {"results": results}, rows)

    async def _open(self, request: Request, task: Task, body_class: type[AnyBody]) -> tuple[Any, AnyBody]:
        body = await self._in_executor(body_class.parse, request.state.ticket.body)
        return request.state.ticket.choose_model(body.model, task).encoder, body

    async def _tokenize(self, make_row: Callable[[Any], Row], items: list[Any]) -> list[Row]:
        """Makes a row of every item, off the event loop. It stops early if the request is cancelled."""
        rows: list[Row] = []
        for start in range(0, len(items), INPUTS_PER_TURN):
            rows += await self._in_executor(list, map(make_row, items[start : start + INPUTS_PER_TURN]))
        return rows

    async def _respond(self, ticket: Ticket, fields: dict[str, Any], rows: list[Row]) -> Response:
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, rows)))
        ticket.count_tokens(usage["prompt_tokens"])
        return await self._in_executor(json_response, fields | {"model": ticket.model.name, "usage": usage})

    async def _in_executor(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)


async def _run(ticket: Ticket, rows: list[Row]) -> list[np.ndarray]:
    ticket.submit(Inputs(rows))
    results = dict([await ticket.next_event() for _ in rows])
    return [results[index] for index in range(len(rows))]


def _encode(vector: np.ndarray, encoding_format: str) -> list[float] | str:
    return vector.tolist() if encoding_format == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()
