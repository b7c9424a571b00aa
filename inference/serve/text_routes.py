"""The routes /v1/chat/completions, /v1/completions and /tokenize."""

import sys
from contextlib import nullcontext
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from . import chat, completions
from .completions import Answer
from .errors import RequestError
from .executor import in_executor
from .json_chunks import event_stream, json_response
from .schemas import MAX_MESSAGES, ChatBody, CompletionBody, Conversation, Message
from .served import Served

MAX_TOKENIZED_CHARACTERS = 1 << 20
"""A text may be longer than the model's context, since callers count its tokens in order to split it."""


class TokenizeBody(Conversation):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field([])
    prompt: Annotated[str, Field(max_length=MAX_TOKENIZED_CHARACTERS)] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


def add(app: FastAPI) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completion(request: Request) -> Response:
        body = await request.state.ticket.parse(ChatBody)
        return await _respond(await chat.start(request.state.ticket, body), body.stream)

    @app.post("/v1/completions")
    async def completion(request: Request) -> Response:
        body = await request.state.ticket.parse(CompletionBody)
        return await _respond(await completions.start(request.state.ticket, body), body.stream)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        ticket = request.state.ticket
        body = await ticket.parse(TokenizeBody)
        served = ticket.choose_model(body.model, "generate" if body.messages else "tokenize")
        async with served.generator.image_permits if body.has_images else nullcontext():
            tokens = await in_executor(_tokenize, served, body)
        ticket.count_tokens(tokens["count"])
        return await in_executor(json_response, tokens)


def _tokenize(served: Served, body: TokenizeBody) -> dict[str, Any]:
    if (body.prompt is None) == (not body.messages):
        raise RequestError(400, "Give either 'prompt' or 'messages'", "prompt")
    if body.prompt is None:
        assert served.generator is not None
        ids, _ = served.generator.chat_prompt(body, MAX_TOKENIZED_CHARACTERS)
    else:
        ids = served.tokenizer(body.prompt, add_special_tokens=body.add_special_tokens, verbose=False)["input_ids"]
    positions = None if served.positions == sys.maxsize else served.positions
    pieces = {"token_strs": served.tokenizer.convert_ids_to_tokens(ids)} if body.return_token_strs else {}
    return {"count": len(ids), "max_model_len": positions, "tokens": ids} | pieces


async def _respond(answer: Answer, stream: bool) -> Response:
    if stream:
        return event_stream(answer.events())
    return await in_executor(json_response, await answer.full_response())
