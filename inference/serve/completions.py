"""Completions and chat completions: from a body to jobs, and from their tokens to OpenAI's objects."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from ..engine.sequence import Rules
from ..hf.detokenize import TextStream, stop_strings
from ..ops.plan.sample import Sampling, random_bits
from .decoding import Completion, Penalties, Token
from .errors import RequestError
from .gate import Ticket
from .json_chunks import json_chunks
from .schemas import Generation
from .served import Served

Json = dict[str, Any]


def jobs(
    served: Served, body: Generation, prompts: list[list[int]], max_tokens: int | None, logprobs: int | None
) -> list[Completion]:
    """`n` for each prompt. A setting that the body lacks is the model's own, or else changes nothing."""

    def setting(name: str, neutral: Any) -> Any:
        return next(each for each in (getattr(body, name), getattr(served.defaults, name), neutral) if each is not None)

    served.check_ids("logit_bias", list(body.logit_bias))
    sampling = Sampling(
        setting("temperature", 1.0), max(setting("top_k", 0), 0), setting("top_p", 1.0), setting("min_p", 0.0)
    )
    if sampling.temperature < 1e-5 or not sampling.top_p:
        sampling = Sampling()
    penalties = Penalties(
        body.presence_penalty, body.frequency_penalty, setting("repetition_penalty", 1.0), body.logit_bias
    )
    seed, made = secrets.randbits(64) if body.seed is None else body.seed, []
    for prompt in prompts:
        room = served.positions - len(prompt)
        if max_tokens is not None and max_tokens > room:
            message = f"{len(prompt):,} tokens and {max_tokens:,} new ones exceed the model's {served.positions:,}"
            raise RequestError(400, message, "max_tokens", "context_length_exceeded")
        rules = Rules(max_tokens or room, sampling, ends=frozenset() if body.ignore_eos else served.ends)
        made += [Completion(prompt, rules, random_bits(seed, index), penalties, logprobs) for index in range(body.n)]
    return made


@dataclass
class Piece:
    """More of one choice."""

    index: int
    text: str = ""
    tokens: list[tuple[int, Token]] = field(default_factory=list)
    """Those that begin in the text, each with its offset in the whole choice's."""
    finish_reason: str | None = None


class _Choice:
    def __init__(self, index: int, job: Completion, text: TextStream) -> None:
        self._index, self._ends, self._text = index, job.rules.ends, text
        self._held: deque[tuple[int, Token]] = deque()
        self.made, self.finished = 0, False

    def add(self, token: Token) -> Piece:
        text, is_end = self._text, token.id in self._ends
        self.made += 1
        if not is_end:
            self._held.append((text.decoded, token))
        piece = Piece(self._index, text.add(None if is_end else token.id, token.last))
        while self._held and (self._held[0][0] < text.sent or (token.last and not text.stopped)):
            piece.tokens.append(self._held.popleft())
        if token.last or text.stopped:
            self.finished, piece.finish_reason = True, "stop" if is_end or text.stopped else "length"
        return piece


class Answer:
    """A completion's. Making one starts the jobs."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    continues_prompt = True

    def __init__(self, served: Served, ticket: Ticket, body: Generation, jobs: list[Completion]) -> None:
        self._ticket, self._vocabulary = ticket, served.vocabulary
        self._with_usage, self._with_logprobs = body.stream_options.include_usage, jobs[0].logprobs is not None
        self._header = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": served.name,
        }
        self._prompt_tokens = sum(len(job.prompt) for job in jobs[:: body.n])
        stops = stop_strings(body.stop) + stop_strings(served.defaults.stop_strings)
        self._choices = [
            _Choice(index, job, TextStream(served.vocabulary, stops, job.prompt if self.continues_prompt else []))
            for index, job in enumerate(jobs)
        ]
        ticket.submit(jobs)

    async def whole(self) -> Json:
        """Wait for every choice, and return a document for `json_chunks`."""
        joined = [Piece(index) for index in range(len(self._choices))]
        texts: list[list[str]] = [[] for _ in joined]
        async for piece in self._pieces():
            texts[piece.index].append(piece.text)
            joined[piece.index].tokens += piece.tokens
            if piece.finish_reason:
                joined[piece.index].text = "".join(texts[piece.index])
                joined[piece.index].finish_reason = piece.finish_reason
        choices = (self._choice(piece, self._content) for piece in joined)
        return self._header | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """Yield the answer as server-sent events."""
        async for document in self._event_documents():
            for chunk in json_chunks(document, "data: ", "\n\n"):
                yield chunk
                await asyncio.sleep(0)  # Sending does not yield to other requests while the socket has room.
        yield "data: [DONE]\n\n"

    async def _event_documents(self) -> AsyncIterator[Json]:
        header = self._header | {"object": self.chunk_object} | ({"usage": None} if self._with_usage else {})
        try:
            for choice in self._openings():
                yield header | {"choices": [choice]}
            async for piece in self._pieces():
                choices = [self._choice(piece, self._delta)]
                yield header | {"choices": iter(choices) if self._with_logprobs else choices}
            if self._with_usage:
                yield header | {"choices": [], "usage": self._usage()}
        except Exception as error:
            yield RequestError.of(error).body

    async def _pieces(self) -> AsyncIterator[Piece]:
        unfinished = len(self._choices)
        while unfinished:
            index, token = await self._ticket.next_event()
            if self._choices[index].finished:  # The model runs a little ahead of the search for stop strings.
                continue
            piece = self._choices[index].add(token)
            if piece.finish_reason:
                self._ticket.cancel(index)
                unfinished -= 1
            if piece.text or piece.finish_reason:
                yield piece

    def _usage(self) -> Json:
        given, made = self._prompt_tokens, sum(each.made for each in self._choices)
        return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}

    def _choice(self, piece: Piece, content: Callable[[str], Json]) -> Json:
        logprobs = self._logprobs(piece.tokens) if self._with_logprobs else None
        return {"index": piece.index, **content(piece.text), "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _openings(self) -> list[Json]:
        return []

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: list[tuple[int, Token]]) -> Json:
        return {
            "tokens": (self._vocabulary.spell(token.id) for _, token in tokens),
            "token_logprobs": (token.logprob for _, token in tokens),
            "top_logprobs": (self._likeliest(token) for _, token in tokens),
            "text_offset": (offset for offset, _ in tokens),
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        """Return the likeliest tokens and the chosen one. Of two that are spelt alike, the likelier stays."""
        candidates = [(token.id, token.logprob), *reversed(token.likeliest)]
        return {self._vocabulary.spell(candidate): logprob for candidate, logprob in candidates}


class ChatAnswer(Answer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    continues_prompt = False

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(len(self._choices))]

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, tokens: list[tuple[int, Token]]) -> Json:
        content = (
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*top) for top in token.likeliest]}
            for _, token in tokens
        )
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {"token": vocabulary.spell(token), "logprob": logprob, "bytes": list(vocabulary.token_bytes(token))}
