"""Completions: turns a body into a job, and its tokens into OpenAI's objects. Chats build on it."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.request import Prompt, SamplingParams, StepOutput
from ..engine.sampler import random_bits
from ..hf.detokenize import TextStream
from ..hf.grammar import json_rule
from ..hf.replies import ReplyDelta, ReplyStream
from ..ops.plan.sample_batch import LogitBias
from .decoding import Completion
from .errors import RequestError, refusing
from .executor import in_executor
from .gate import Ticket
from .generator import Generator
from .json_chunks import json_chunks
from .schemas import CompletionBody, Generation, as_prompt_list

Json = dict[str, Any]
_MIN_LOGPROB = -9999.0  # JSON has no infinity.
_COMPLETION_TOKENS = 16  # OpenAI's default.


async def start(ticket: Ticket, body: CompletionBody) -> "Answer":
    generator = ticket.choose_model(body.model, "generate").generator
    assert generator is not None
    ticket.reserve(body.n * len(as_prompt_list(body.prompt)))
    job, stops = await in_executor(_prepare, generator, ticket.model.adapter, body), generator.stop_strings(body.stop)
    texts = (TextStream(generator.vocabulary, stops, prompt.token_ids) for prompt in job.prompts for _ in range(body.n))
    return Answer(generator, ticket, body, job, [ReplyStream(text) for text in texts])


def _prepare(generator: Generator, adapter: str | None, body: CompletionBody) -> Completion:
    prompts, grammar = generator.raw_prompts(body.prompt), None
    with refusing("response_format"):
        if (schema := body.answer_schema()) is not None:
            generator.grammar(grammar := f"start: {json_rule(schema)}")
    max_tokens = body.max_tokens or min(_COMPLETION_TOKENS, generator.positions - max(map(len, prompts)))
    return replace(make_job(generator, adapter, body, prompts, max_tokens, body.logprobs), grammar=grammar)


def make_job(
    generator: Generator,
    adapter: str | None,
    body: Generation,
    prompts: list[list[int]],
    max_tokens: int | None,
    logprobs: int | None,
) -> Completion:
    """Translate a request's body. A setting that it lacks is the model's own, or else changes nothing."""

    def setting(name: str, neutral: Any) -> Any:
        return next(
            value for value in (getattr(body, name), getattr(generator.defaults, name), neutral) if value is not None
        )

    generator.check_ids("logit_bias", list(body.logit_bias))
    generator.check_ids("stop_token_ids", body.stop_token_ids)
    is_greedy = setting("temperature", 1.0) < 1e-5 or not setting("top_p", 1.0)
    shared = SamplingParams(
        max_new_tokens=0,
        repetition_penalty=setting("repetition_penalty", 1.0),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=LogitBias(body.logit_bias) if body.logit_bias else None,
        temperature=0.0 if is_greedy else setting("temperature", 1.0),
        top_k=min(max(setting("top_k", 0), 0), len(generator.token_ids)),
        top_p=setting("top_p", 1.0),
        min_p=setting("min_p", 0.0),
        stop_token_ids=generator.stop_token_ids.union(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
        logprobs=logprobs,
    )
    params = []
    for prompt in prompts:
        positions_left = generator.positions - len(prompt)
        if max_tokens is not None and max_tokens > positions_left:
            message = f"{len(prompt):,} tokens and {max_tokens:,} new ones exceed the model's {generator.positions:,}"
            raise RequestError(400, message, "max_tokens", "context_length_exceeded")
        params.append(replace(shared, max_new_tokens=max_tokens or positions_left))
    prompt_seeds = [secrets.randbits(64) if body.seed is None else body.seed for _ in prompts]
    seeds = [[random_bits(seed, index) for index in range(body.n)] for seed in prompt_seeds]
    salted = [Prompt(ids, generator.first_position, cache_salt=body.cache_salt) for ids in prompts]
    return Completion(salted, params, seeds, adapter)


@dataclass
class Piece:
    """The next part of one choice."""

    index: int
    delta: ReplyDelta
    tokens: list[tuple[int, StepOutput]] = field(default_factory=list)
    """The tokens that begin in this text, each with its offset in the text of the whole choice."""
    finish_reason: str | None = None


class _Choice:
    def __init__(self, index: int, text: ReplyStream) -> None:
        self._index, self._text = index, text
        self._unsent: deque[tuple[int, StepOutput]] = deque()
        """Tokens whose text is held back, as a stop string may begin in it."""
        self.num_generated, self.finished = 0, False
        self.first_token_time = 0.0

    def add(self, token: StepOutput) -> Piece:
        text, is_last, is_stop_token = self._text, token.finish_reason is not None, token.finish_reason == "stop"
        self.num_generated += 1
        if not is_stop_token:
            self._unsent.append((text.decoded, token))
        piece = Piece(self._index, text.add(None if is_stop_token else token.token_id, is_last))
        while self._unsent and (self._unsent[0][0] < text.sent or (is_last and not text.stopped)):
            piece.tokens.append(self._unsent.popleft())
        if is_last or text.stopped:
            reason = "tool_calls" if is_stop_token and text.num_calls else "stop"
            self.finished, piece.finish_reason = True, reason if is_stop_token or text.stopped else "length"
        return piece


def token_logprob(token: StepOutput) -> float:
    assert token.logprobs is not None
    return max(token.logprobs.logprob, _MIN_LOGPROB)


def top_logprobs(token: StepOutput) -> list[tuple[int, float]]:
    assert token.logprobs is not None
    pairs = zip(token.logprobs.top_ids, token.logprobs.top_logprobs, strict=True)
    return [(token_id, max(logprob, _MIN_LOGPROB)) for token_id, logprob in pairs]


class Answer:
    """The response to a completion request. The constructor starts the job."""

    prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, generator: Generator, ticket: Ticket, body: Generation, job: Completion, streams: list[ReplyStream]
    ) -> None:
        """`streams` has one for each choice."""
        self._ticket, self._vocabulary = ticket, generator.vocabulary
        self._with_usage, self._with_logprobs = body.stream_options.include_usage, job.params[0].logprobs is not None
        self._header = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": ticket.model.name,
        }
        self._choices, self._choices_per_prompt = [_Choice(*pair) for pair in enumerate(streams)], body.n
        ticket.count_tokens(sum(len(prompt.token_ids) for prompt in job.prompts))
        ticket.submit(job)

    async def full_response(self) -> Json:
        """Wait for every choice, and return a document for `json_chunks`."""
        deltas: list[list[ReplyDelta]] = [[] for _ in self._choices]
        totals = [Piece(index, ReplyDelta()) for index in range(len(self._choices))]
        async for piece in self.pieces():
            deltas[piece.index].append(piece.delta)
            totals[piece.index].tokens += piece.tokens
            totals[piece.index].finish_reason = piece.finish_reason
        choices = (self._choice(total, self._content(deltas[total.index])) for total in totals)
        return self._header | {"object": self.response_object, "choices": choices, "usage": self.usage()}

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
            async for piece in self.pieces():
                choices = [self._choice(piece, self._delta(piece.delta))]
                yield header | {"choices": iter(choices) if self._with_logprobs else choices}
            if self._with_usage:
                yield header | {"choices": [], "usage": self.usage()}
        except Exception as error:
            yield RequestError.of(error).body

    async def pieces(self) -> AsyncIterator[Piece]:
        unfinished, record = len(self._choices), self._ticket.record
        while unfinished:
            token = await self._ticket.next_event()
            choice = self._choices[index := token.sequence_index]
            if choice.finished:  # The model runs a little ahead of the search for stop strings.
                continue
            if not choice.num_generated:
                choice.first_token_time = record.seconds
                record.first_token_seconds = record.first_token_seconds or choice.first_token_time
                record.cached_tokens += 0 if index % self._choices_per_prompt else token.num_cached_tokens
            piece = choice.add(token)
            record.completion_tokens += 1
            if piece.finish_reason:
                unfinished -= 1
                if choice.num_generated > 1:
                    record.token_seconds = (record.seconds - choice.first_token_time) / (choice.num_generated - 1)
                if token.finish_reason is None:
                    self._ticket.stop_choice(index)
            if piece.delta or piece.finish_reason or (piece.tokens and self._with_logprobs):
                yield piece

    def usage(self) -> Json:
        record = self._ticket.record
        return {
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": record.completion_tokens,
            "total_tokens": record.prompt_tokens + record.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
        }

    def _choice(self, piece: Piece, content: Json) -> Json:
        logprobs = self._logprobs(piece.tokens) if self._with_logprobs else None
        return {"index": piece.index, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _openings(self) -> list[Json]:
        return []

    def _content(self, deltas: Iterable[ReplyDelta]) -> Json:
        return {"text": "".join(delta.content for delta in deltas)}

    def _delta(self, delta: ReplyDelta) -> Json:
        return {"text": delta.content}

    def _logprobs(self, tokens: list[tuple[int, StepOutput]]) -> Json:
        return {
            "tokens": (self._vocabulary.spell(token.token_id) for _, token in tokens),
            "token_logprobs": (token_logprob(token) for _, token in tokens),
            "top_logprobs": (self._likeliest(token) for _, token in tokens),
            "text_offset": (offset for offset, _ in tokens),
        }

    def _likeliest(self, token: StepOutput) -> dict[str, float]:
        """Return the likeliest tokens and the chosen one. Of two that are spelt alike, the likelier stays."""
        candidates = [(token.token_id, token_logprob(token)), *reversed(top_logprobs(token))]
        return {self._vocabulary.spell(candidate): logprob for candidate, logprob in candidates}
