"""Completions and chat completions: from a body to jobs, and from their tokens to OpenAI's objects."""

import json
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from ..engine.sequence import Rules
from ..ops.plan.sample import Sampling, random_bits
from .decoding import Completion, Penalties, Token
from .errors import Refused
from .gate import Ticket
from .schemas import Generation
from .served import Served
from .text import TextStream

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
            raise Refused(400, message, "max_tokens", "context_length_exceeded")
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
        self._ticket, self._spell = ticket, served.vocabulary.spell
        self._with_usage, self._with_logprobs = body.stream_options.include_usage, jobs[0].logprobs is not None
        self._header = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": served.name,
        }
        self._prompt_tokens = sum(len(job.prompt) for job in jobs[:: body.n])
        stops = _strings(body.stop) + _strings(served.defaults.stop_strings)
        self._choices = [
            _Choice(index, job, TextStream(served.vocabulary, stops, job.prompt if self.continues_prompt else []))
            for index, job in enumerate(jobs)
        ]
        ticket.submit(jobs)

    async def whole(self) -> Json:
        pieces: list[list[Piece]] = [[] for _ in self._choices]
        async for piece in self._pieces():
            pieces[piece.index].append(piece)
        choices = [self._choice(_joined(each), self._content) for each in pieces]
        return self._header | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """Server-sent ones."""
        header = self._header | {"object": self.chunk_object} | ({"usage": None} if self._with_usage else {})
        try:
            for choice in self._openings():
                yield _event(header | {"choices": [choice]})
            async for piece in self._pieces():
                yield _event(header | {"choices": [self._choice(piece, self._delta)]})
            if self._with_usage:
                yield _event(header | {"choices": [], "usage": self._usage()})
        except Exception as error:
            yield _event(Refused.of(error).body)
        yield "data: [DONE]\n\n"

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
            "tokens": [self._spell(token.id) for _, token in tokens],
            "token_logprobs": [token.logprob for _, token in tokens],
            "top_logprobs": [self._likeliest(token) for _, token in tokens],
            "text_offset": [offset for offset, _ in tokens],
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        """With the chosen one. Of two tokens that are spelt alike, the likelier stays."""
        return {self._spell(each): logprob for each, logprob in [(token.id, token.logprob), *token.likeliest[::-1]]}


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
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*each) for each in token.likeliest]}
            for _, token in tokens
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}


def _strings(given: str | list[str] | None) -> list[str]:
    return list(filter(None, [given] if isinstance(given, str) else given or ()))


def _joined(pieces: list[Piece]) -> Piece:
    text, tokens = "".join(each.text for each in pieces), [token for each in pieces for token in each.tokens]
    return Piece(pieces[0].index, text, tokens, pieces[-1].finish_reason)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
