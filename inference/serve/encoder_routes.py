"""The routes /v1/embeddings, /v1/rerank and /v1/classify."""

import asyncio
import base64
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from fastapi import FastAPI, Request, Response
from pydantic import Field

from ..hf.encoders.batches import Row
from ..hf.encoders.models import BadInput, ForeignTokenIds, TooLong
from .encoders import Inputs
from .errors import RequestError, refusing
from .executor import in_executor
from .gate import Ticket
from .json_chunks import json_response
from .schemas import MAX_INPUTS, Body, Count, NonEmptyList, Texts, as_prompt_list
from .served import Task

INPUTS_PER_TURN = 16  # Requests take turns on one thread, so a large one delays a small one only by this many inputs.
_MAX_INLINE_INPUTS = 4  # The event loop itself tokenizes and serializes a small request with so few.
_executor = ThreadPoolExecutor(1, "encoders")
_tokenizing = threading.Lock()  # A call changes the tokenizer's settings.
_ADVICE = {
    TooLong: (". Set 'truncate' to true to cut it", "context_length_exceeded"),
    ForeignTokenIds: (
        ", so they may be another tokenizer's. Send text: LangChain's OpenAIEmbeddings sends tiktoken's ids unless "
        "check_embedding_ctx_length=False. If the ids are this model's own, set 'trust_token_ids' to true.",
        "foreign_token_ids",
    ),
}
Pair = Annotated[list[str], Field(min_length=2, max_length=2, fail_fast=True)]


class EncoderBody(Body):
    # These two are not OpenAI's.
    prompt_name: str | None = None
    truncate: bool | None = None


class EmbeddingBody(EncoderBody):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    trust_token_ids: bool = False


class RerankBody(EncoderBody):
    query: Annotated[str, Field(min_length=1)]
    documents: NonEmptyList[str]
    top_n: Count | None = None
    return_documents: bool = False


class ClassifyBody(EncoderBody):
    input: str | NonEmptyList[str] | NonEmptyList[Pair]


AnyBody = TypeVar("AnyBody", bound=EncoderBody)


def add(app: FastAPI) -> None:
    for path, route in ("/v1/embeddings", _embed), ("/v1/rerank", _rerank), ("/v1/classify", _classify):
        app.add_route(path, route, ["POST"])  # `app.post` would look for dependencies to inject at each request.


async def _embed(request: Request) -> Response:
    body, call = await _open(request, EmbeddingBody, "embed")
    with refusing("dimensions"):
        call.encoder.check_dimensions(body.dimensions)

    def rows_of_ids(lists: Sequence[list[int]]) -> list[Row | BadInput]:
        return [call.encoder.row_of_ids(ids, call.prompt, call.truncate, body.trust_token_ids) for ids in lists]

    items = as_prompt_list(body.input)
    vectors = await call.run("input", items, None if isinstance(items[0], str) else rows_of_ids)
    shortened = (call.encoder.shorten(vector, body.dimensions) for vector in vectors)
    data = (
        {"object": "embedding", "index": index, "embedding": _encode(vector, body.encoding_format)}
        for index, vector in enumerate(shortened)
    )
    return await call.respond({"object": "list", "data": data})


async def _rerank(request: Request) -> Response:
    body, call = await _open(request, RerankBody, "rerank")
    pairs = [(body.query, document) for document in body.documents[: MAX_INPUTS + 1]]
    logits = call.encoder.log_odds(np.stack(await call.run("documents", pairs)))
    # The order comes from the logits, because the sigmoid of a large logit rounds to 1.
    ranking = np.argsort(-logits, kind="stable").tolist()[: body.top_n]
    scores = torch.from_numpy(logits).double().sigmoid().tolist()
    results = (
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in ranking
    )
    return await call.respond({"results": results})


async def _classify(request: Request) -> Response:
    body, call = await _open(request, ClassifyBody, "classify")
    inputs = [body.input] if isinstance(body.input, str) else body.input[: MAX_INPUTS + 1]
    items = [item if isinstance(item, str) else tuple(item) for item in inputs]
    logits, labels = np.stack(await call.run("input", items)), call.encoder.labels
    data = (
        {"index": index, "label": labels[logits[index].argmax()], "probs": probs.tolist(), "num_classes": len(labels)}
        for index, probs in enumerate(call.encoder.probabilities(logits))
    )
    head = {"id": f"classify-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    return await call.respond(head | {"data": data, "labels": labels})


class _Call:
    """One request to an encoder."""

    def __init__(self, ticket: Ticket, body: EncoderBody, task: Task) -> None:
        served = ticket.choose_model(body.model, task)
        assert served.encoder is not None
        self.encoder: Any = served.encoder.model
        self.truncate = served.truncate if body.truncate is None else body.truncate
        self._ticket, self._name = ticket, served.name
        self._rows: list[Row] = []
        with refusing("prompt_name"):
            self.prompt = self.encoder.prompt(body.prompt_name)

    async def run(self, field: str, items: list[Any], tokenize: Callable[..., Any] | None = None) -> list[np.ndarray]:
        """Tokenize the items, run them, and return their results in order."""
        if len(items) > MAX_INPUTS:
            raise RequestError(400, f"'{field}' has more than {MAX_INPUTS:,} items", field)
        tokenize = tokenize or partial(self.encoder.rows, prompt=self.prompt, truncate=self.truncate)
        for start in range(0, len(items), INPUTS_PER_TURN):
            for row in await _take_turn(tokenize, items[start : start + INPUTS_PER_TURN], self._is_small(items)):
                if isinstance(row, BadInput):
                    name = f"'{field}[{len(self._rows)}]'" + " with the query" * (field == "documents")
                    advice, code = _ADVICE.get(type(row), ("", None))
                    raise RequestError(400, f"{name} {row}{advice}", field, code)
                self._rows.append(row)
        self._ticket.submit(Inputs(self._rows))
        results = dict(await self._ticket.results(len(items)))
        return [results[index] for index in range(len(items))]

    async def respond(self, fields: dict[str, Any]) -> Response:
        tokens, truncated = sum(map(len, self._rows)), sum(row.truncated for row in self._rows)
        self._ticket.count_tokens(tokens)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "truncated_inputs": truncated}
        document = fields | {"model": self._name, "usage": usage}
        return await in_executor(json_response, document, unless=self._is_small(self._rows))

    def _is_small(self, items: Sequence[Any]) -> bool:
        return self._ticket.is_small and len(items) <= _MAX_INLINE_INPUTS


async def _open(request: Request, body_class: type[AnyBody], task: Task) -> tuple[AnyBody, _Call]:
    ticket = request.state.ticket
    body = await ticket.parse(body_class)
    return body, _Call(ticket, body, task)


async def _take_turn(tokenize: Callable[[list[Any]], Any], items: list[Any], is_small: bool) -> Any:
    """Tokenize on the encoders' thread, or at once if the request is small and that thread is idle."""

    def tokenize_alone() -> Any:
        with _tokenizing:
            return tokenize(items)

    if is_small and _tokenizing.acquire(blocking=False):
        try:
            return tokenize(items)
        finally:
            _tokenizing.release()
    return await asyncio.get_running_loop().run_in_executor(_executor, tokenize_alone)


def _encode(vector: np.ndarray, encoding_format: str) -> np.ndarray | str:
    return vector if encoding_format == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()
