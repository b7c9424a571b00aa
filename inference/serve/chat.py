"""Chat completions: turns a body into a job, and its tokens into messages."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ..engine.request import StepOutput
from ..hf.replies import ReplyDelta, join_deltas
from .completions import Answer, Json, make_job, token_logprob, top_logprobs
from .decoding import Completion, ImagePrompt
from .errors import RequestError, refusing
from .executor import in_executor
from .gate import Ticket
from .generator import Generator
from .schemas import ChatBody


async def start(ticket: Ticket, body: ChatBody) -> "ChatAnswer":
    generator = ticket.choose_model(body.model, "generate").generator
    assert generator is not None
    if body.top_logprobs and not body.logprobs:
        raise RequestError(400, "'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
    ticket.reserve(body.n)
    async with generator.image_permits if body.has_images else nullcontext():
        job, request = await in_executor(_prepare, generator, ticket.model.adapter, body)
        if job.media and generator.engine is None:
            ticket.reserve_bytes(sum(value.nbytes for value in job.media.values()))
        elif job.media:
            ticket.submit(ImagePrompt(job.media, job.adapter, body.cache_salt))
            job = replace(job, prompts=[await ticket.next_event()], media={})
    ids, stops = job.prompts[0].token_ids, generator.stop_strings(body.stop)
    streams = [generator.reply_format.stream(generator.vocabulary, ids, stops, **request) for _ in range(body.n)]
    return ChatAnswer(generator, ticket, body, job, streams)


def _prepare(generator: Generator, adapter: str | None, body: ChatBody) -> tuple[Completion, dict[str, Any]]:
    """Return the job, and the arguments that describe its reply to a `ReplyFormat`."""
    ids, media = generator.chat_prompt(body)
    generator.check_prompt("messages", ids, is_text=not media)
    request = body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}, exclude_none=True)
    with refusing("response_format"):
        request["schema"] = body.answer_schema()
    with refusing("tools" if body.tools or body.response_format is None else "response_format"):
        if (grammar := generator.reply_format.grammar(ids, **request)) is not None:
            generator.grammar(grammar)
    max_tokens, logprobs = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
    job = make_job(generator, adapter, body, [ids], max_tokens, logprobs)
    return replace(job, grammar=grammar, media=media), request


class ChatAnswer(Answer):
    prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(len(self._choices))]

    def _content(self, deltas: Iterable[ReplyDelta]) -> Json:
        return {"message": join_deltas(deltas)}

    def _delta(self, delta: ReplyDelta) -> Json:
        return {"delta": delta.as_openai()}

    def _logprobs(self, tokens: list[tuple[int, StepOutput]]) -> Json:
        content = (
            self._entry(token.token_id, token_logprob(token))
            | {"top_logprobs": [self._entry(*top) for top in top_logprobs(token)]}
            for _, token in tokens
        )
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {"token": vocabulary.spell(token), "logprob": logprob, "bytes": list(vocabulary.token_bytes(token))}
