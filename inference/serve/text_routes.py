"""The routes /v1/chat/completions, /v1/completions and /tokenize."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from . import chat, completions
from .completions import Answer
from .executor import in_executor
from .json_chunks import json_response
from .schemas import ChatBody, CompletionBody


def add(app: FastAPI) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completion(request: Request) -> Response:
        body = await in_executor(ChatBody.parse, request.state.ticket.body)
        return await _respond(await chat.start(request.state.ticket, body), body.stream)

    @app.post("/v1/completions")
    async def completion(request: Request) -> Response:
        body = await in_executor(CompletionBody.parse, request.state.ticket.body)
        return await _respond(await completions.start(request.state.ticket, body), body.stream)


async def _respond(answer: Answer, stream: bool) -> Response:
    if stream:
        return StreamingResponse(answer.events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
    return await in_executor(json_response, await answer.full_response())
