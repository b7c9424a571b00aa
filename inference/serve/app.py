"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from . import completions, encoder_routes
from .completions import Answer, ChatAnswer
from .decoding import Completion
from .errors import RequestError
from .gate import Gate, Queue, Ticket
from .json_chunks import json_response
from .schemas import Body, ChatBody, CompletionBody, as_prompt_list
from .served import Served

_COMPLETION_TOKENS = 16  # OpenAI's default.
Kind = TypeVar("Kind", bound=Body)


def make_app(served: Served, api_key: str | None, capacity: int) -> FastAPI:
    queue = Queue(served.worker, capacity)
    routes, app = _Routes(served, queue), FastAPI(openapi_url=None)
    app.add_middleware(Gate, queue=queue, api_key=api_key)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _error)
    app.get("/health")(routes.health)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.complete)
    encoder_routes.add(app, served.encoder, served.name, routes.check_name)
    return app


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return RequestError.of(error).response()


class _Routes:
    def __init__(self, served: Served, queue: Queue) -> None:
        self._served, self._queue = served, queue
        self._card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "fused-inference"}
        self._executor = ThreadPoolExecutor(2)  # Parses, tokenizes and serializes, off the event loop.

    async def health(self) -> Response:
        return JSONResponse({"status": "ok", "requests": self._queue.taken, "jobs": self._served.worker.unfinished})

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self.check_name(name)
        return JSONResponse(self._card)

    async def chat(self, request: Request) -> Response:
        ticket, body = await self._open(request, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise RequestError(400, "'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
        ticket.reserve(body.n)
        job = await self._in_executor(self._chat_job, body)
        return await self._respond(ChatAnswer(self._served, ticket, body, job), body.stream)

    async def complete(self, request: Request) -> Response:
        ticket, body = await self._open(request, CompletionBody)
        ticket.reserve(body.n * len(as_prompt_list(body.prompt)))
        job = await self._in_executor(self._completion_job, body)
        return await self._respond(Answer(self._served, ticket, body, job), body.stream)

    def _chat_job(self, body: ChatBody) -> Completion:
        prompt = self._served.chat_prompt([message.for_template() for message in body.messages])
        max_tokens = body.max_completion_tokens or body.max_tokens
        return completions.make_job(
            self._served, body, [prompt], max_tokens, body.top_logprobs if body.logprobs else None
        )

    def _completion_job(self, body: CompletionBody) -> Completion:
        prompts = self._served.raw_prompts(body.prompt)
        max_tokens = body.max_tokens or min(_COMPLETION_TOKENS, self._served.positions - max(map(len, prompts)))
        return completions.make_job(self._served, body, prompts, max_tokens, body.logprobs)

    async def _open(self, request: Request, kind: type[Kind]) -> tuple[Ticket, Kind]:
        if not self._served.completes:
            raise RequestError(400, f"{self._served.name} is not a model for {request.url.path}", "model")
        body = await self._in_executor(kind.parse, request.state.ticket.body)
        self.check_name(body.model)
        return request.state.ticket, body

    def check_name(self, name: str | None) -> None:
        if name not in (None, self._served.name):
            raise RequestError(404, f"This server has only the model {self._served.name!r}", "model", "model_not_found")

    async def _respond(self, answer: Answer, stream: bool) -> Response:
        if stream:
            return StreamingResponse(answer.events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        return await self._in_executor(json_response, await answer.full_response())

    async def _in_executor(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)
