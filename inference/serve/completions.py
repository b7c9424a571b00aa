"""Completions and chat completions: turns a body into a job, and its tokens into OpenAI's objects."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.request import Prompt, SamplingParams, StepOutput
from ..engine.sampler import random_bits
from ..hf.detokenize import TextStream, stop_strings
from ..ops.plan.sample_batch import LogitBias
from .decoding import Completion
from .errors import RequestError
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
    prompts = await in_executor(generator.raw_prompts, body.prompt)
    max_tokens = body.max_tokens or min(_COMPLETION_TOKENS, generator.positions - max(map(len, prompts)))
    job = await in_executor(make_job, generator, ticket.model.adapter, body, prompts, max_tokens, body.logprobs)
    return Answer(generator, ticket, body, job)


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
        stop_token_ids=generator.stop_token_ids,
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
    return Completion([Prompt(ids, generator.first_position) for ids in prompts], params, seeds, adapter)


@dataclass
class Piece:
    """The next part of one choice."""

    index: int
    text: str = ""
    tokens: list[tuple[int, StepOutput]] = field(default_factory=list)
    """The tokens that begin in this text, each with its offset in the text of the whole choice."""
    finish_reason: str | None = None


class _Choice:
    def __init__(self, index: int, text: TextStream) -> None:
        self._index, self._text = index, text
        self._unsent: deque[tuple[int, StepOutput]] = deque()
        """Tokens whose text is held back, as a stop string may begin in it."""
        self.num_generated, self.finished = 0, False

    def add(self, token: StepOutput) -> Piece:
        text, is_last, is_stop_token = self._text, token.finish_reason is not None, token.finish_reason == "stop"
        self.num_generated += 1
        if not is_stop_token:
            self._unsent.append((text.decoded, token))
        piece = Piece(self._index, text.add(None if is_stop_token else token.token_id, is_last))
        while self._unsent and (self._unsent[0][0] < text.sent or (is_last and not text.stopped)):
            piece.tokens.append(self._unsent.popleft())
        if is_last or text.stopped:
            self.finished, piece.finish_reason = True, "stop" if is_stop_token or text.stopped else "length"
        return piece


def _logprob(token: StepOutput) -> float:
    assert token.logprobs is not None
    return max(token.logprobs.logprob, _MIN_LOGPROB)


def _top_logprobs(token: StepOutput) -> list[tuple[int, float]]:
    assert token.logprobs is not None
    pairs = zip(token.logprobs.top_ids, token.logprobs.top_logprobs, strict=True)
    return [(token_id, max(logprob, _MIN_LOGPROB)) for token_id, logprob in pairs]


class Answer:
    """The response to a completion request. The constructor starts the job."""

    prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"
    continues_prompt = True

    def __init__(self, generator: Generator, ticket: Ticket, body: Generation, job: Completion) -> None:
        self._ticket, self._vocabulary = ticket, generator.vocabulary
        self._with_usage, self._with_logprobs = body.stream_options.include_usage, job.params[0].logprobs is not None
        self._header = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": ticket.model.name,
        }
        self._prompt_tokens = sum(len(prompt.token_ids) for prompt in job.prompts)
        stops = stop_strings(body.stop) + stop_strings(generator.defaults.stop_strings)
        self._choices = [
            _Choice(index, TextStream(generator.vocabulary, stops, prompt.token_ids if self.continues_prompt else []))
            for index, prompt in enumerate(prompt for prompt in job.prompts for _ in range(body.n))
        ]
        ticket.submit(job)

    async def full_response(self) -> Json:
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
        return self._header | {"object": self.response_object, "choices": choices, "usage": self._usage()}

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
            token = await self._ticket.next_event()
            index = token.sequence_index
            if self._choices[index].finished:  # The model runs a little ahead of the search for stop strings.
                continue
            piece = self._choices[index].add(token)
            if piece.finish_reason:
                unfinished -= 1
                if token.finish_reason is None:
                    self._ticket.stop_choice(index)
            if piece.text or piece.finish_reason:
                yield piece

    def _usage(self) -> Json:
        prompt, generated = self._prompt_tokens, sum(choice.num_generated for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _choice(self, piece: Piece, content: Callable[[str], Json]) -> Json:
        logprobs = self._logprobs(piece.tokens) if self._with_logprobs else None
        return {"index": piece.index, **content(piece.text), "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _openings(self) -> list[Json]:
        return []

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: list[tuple[int, StepOutput]]) -> Json:
        return {
            "tokens": (self._vocabulary.spell(token.token_id) for _, token in tokens),
            "token_logprobs": (_logprob(token) for _, token in tokens),
            "top_logprobs": (self._likeliest(token) for _, token in tokens),
            "text_offset": (offset for offset, _ in tokens),
        }

    def _likeliest(self, token: StepOutput) -> dict[str, float]:
        """Return the likeliest tokens and the chosen one. Of two that are spelt alike, the likelier stays."""
        candidates = [(token.token_id, _logprob(token)), *reversed(_top_logprobs(token))]
        return {self._vocabulary.spell(candidate): logprob for candidate, logprob in candidates}


class ChatAnswer(Answer):
    prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    continues_prompt = False

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(len(self._choices))]

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, tokens: list[tuple[int, StepOutput]]) -> Json:
        content = (
            self._entry(token.token_id, _logprob(token))
            | {"top_logprobs": [self._entry(*top) for top in _top_logprobs(token)]}
            for _, token in tokens
        )
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {"token": vocabulary.spell(token), "logprob": logprob, "bytes": list(vocabulary.token_bytes(token))}
