"""The engine's interface for generation: a `Prompt` and `SamplingParams` go in, and a `StepOutput` comes out for each
token. A `Sequence` continues one prompt, and a `Request` holds the sequences of one caller."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
import torch

from ..batching.adapters import Adapter
from ..batching.encoder_keys import EncodedInput
from ..cache.layout import CacheLayout
from ..cache.manager import SequenceCache
from ..cache.state import CacheState
from ..cached import cached_property
from ..ops.plan.sample_batch import Int32s, LogitBias, SampleSettings, TokenLogprobs
from ..runtime.abi import MAX_TOP_LOGPROBS
from .media import MediaSpan

if TYPE_CHECKING:
    from .runner import DraftModel

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, eq=False)
class Prompt:
    """What a sequence starts from. The sequences of a request that have the same `Prompt` object run it only once."""

    token_ids: list[int]
    first_position: int = 0
    """The position of the first token. The others count up from it, apart from the shifts of `media`."""
    encoder_input: EncodedInput | None = None
    """The encoder's keys and values, for a decoder with cross-attention."""
    past: CacheState | None = None
    """The state of its first tokens, if the caller has that already."""
    cache_salt: str = ""
    """Prompts share entries of the prefix cache only if their salts are equal."""
    media: tuple[MediaSpan, ...] = ()
    """Its images and sounds, in order. Their tokens' ids matter only to penalties and drafts. The last token of the
    prompt must not lie in a bidirectional span."""
    adapter: Adapter | None = None
    """The LoRA adapter of all its tokens, and of those that follow."""

    @cached_property
    def position_offset(self) -> int:
        """A generated token's position less its index."""
        return self.first_position + sum(span.position_shift for span in self.media)

    def chunk_stop(self, start: int, stop: int) -> int:
        """Move the end of a prefill chunk out of any bidirectional span, whose tokens need each other's keys."""
        for span in self.media:
            if span.start < stop < span.stop and span.bidirectional != "none":
                return span.start if span.start > start else span.stop
        return stop


class TokenMask(ABC):
    """Restricts the tokens of one sequence."""

    @abstractmethod
    def fill(self, generated_ids: list[int], out: Int32s) -> None:
        """Set bit `id % 32` of `out[id // 32]` for each token that may follow `generated_ids`. `out` starts as zeros.

        The mask must depend only on those tokens, because drafts and preemption ask about them out of order. They may
        include a drafted token that an earlier mask ruled out; the result is then not used."""

    def correct_draft(self, generated_ids: list[int], draft: list["DraftToken"]) -> list["DraftToken"]:
        """Return the tokens that must follow, if any do, or else the part of the draft that may."""
        return draft


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are chosen, and when a sequence ends. The sampler applies the fields in the order given here."""

    max_new_tokens: int
    repetition_penalty: float = 1.0
    """Counts the prompt and the generated tokens, as transformers' does."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two count only the generated tokens, as OpenAI's do."""
    logit_bias: LogitBias | None = None
    min_new_tokens: int = 0
    """The stop tokens are banned until this many have been generated."""
    banned_first_token_ids: tuple[int, ...] = ()
    new_token_mask: Callable[[list[int]], TokenMask] | None = None
    """Is called for each sequence, with its prompt's tokens."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    """A stop token does not end the sequence."""
    logprobs: int | None = None
    """If set, each token comes with its log probability, and those of this many of the likeliest tokens."""
    return_logits: bool = False
    """After each step the sequence waits with its `logits`, until the caller appends a token."""

    def __post_init__(self) -> None:
        if self.logprobs is not None and not 0 <= self.logprobs <= MAX_TOP_LOGPROBS:
            raise ValueError(f"logprobs={self.logprobs} must be from 0 to {MAX_TOP_LOGPROBS}")

    @cached_property
    def ending_token_ids(self) -> frozenset[int]:
        return frozenset() if self.ignore_eos else self.stop_token_ids

    @cached_property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @cached_property
    def fixed_settings(self) -> SampleSettings:
        """The sampler's settings that are the same for every token."""
        return SampleSettings(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            bias=self.logit_bias,
        )


class StepOutput(NamedTuple):
    sequence_index: int
    token_id: int
    logprobs: TokenLogprobs | None
    finish_reason: FinishReason | None
    """Set on a sequence's last token."""
    num_cached_tokens: int = 0
    """How many tokens of the prompt came from the prefix cache."""


class DraftToken(NamedTuple):
    token_id: int
    accept_prob: float
    """The probability that it is accepted, together with all the drafted tokens before it."""


class Drafter(Protocol):
    def propose(self, sequence: "Sequence", max_tokens: int) -> list[DraftToken]:
        """Guess the next tokens, for speculative decoding. A wrong guess only costs time."""


class Sequence:
    """A prompt and the tokens generated after it. Token `i` has slot `i` of the cache."""

    index: int
    """Its place in its request."""
    cache: SequenceCache

    def __init__(self, prompt: Prompt, params: SamplingParams, seed: int = 0, drafter: Drafter | None = None) -> None:
        self.prompt, self.params, self.seed, self.drafter = prompt, params, seed, drafter
        self.draft_model: DraftModel | None = None
        """It drafts beside `drafter`. If there is a drafter, the default is the engine's own draft model."""
        self.tokens, self.prompt_length = list(prompt.token_ids), len(prompt.token_ids)
        self.token_mask = params.new_token_mask(prompt.token_ids) if params.new_token_mask else None
        self.prefill_length = self.prompt_length - 1
        """This many tokens take attention's prefill kernel, and the rest its decode kernel. The two round differently,
        so a preempted sequence recomputes each token the way that it first ran."""
        self.long_rope = False
        """Whether its cached keys have longrope's second set of frequencies."""
        self.aborted = False
        self.logits: list[torch.Tensor] = []
        """With `return_logits`: those of the next token, and then those after each token of `draft`."""
        self.draft: list[int] = []
        self.last_turn = 0
        """The number of the last step in which it had its turn."""
        self.num_reported = 0
        """How many of the generated tokens have been returned as `StepOutput`s."""
        self.unreported_logprobs: dict[int, TokenLogprobs] = {}
        """By the token's index among the generated ones."""
        self._token_array: Int32s = np.zeros(0, np.int32)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def num_computed(self) -> int:
        """The number of tokens that are in the cache."""
        return self.cache.state.length

    @property
    def awaits_caller(self) -> bool:
        """Whether it has returned logits, and cannot run until its caller appends a token."""
        return bool(self.logits)

    @property
    def next_position(self) -> int:
        return self.prompt.position_offset + len(self.tokens)

    @property
    def finish_reason(self) -> FinishReason | None:
        """None while it goes on. It is derived from the tokens, so no interrupt can leave the two at odds."""
        params, num_generated = self.params, len(self.tokens) - self.prompt_length
        if num_generated and self.tokens[-1] in params.ending_token_ids:
            return "stop"
        return "length" if num_generated >= params.max_new_tokens else "abort" if self.aborted else None

    @property
    def prefill_stop(self) -> int:
        """Where the next prefill chunk must end at the latest. The last token is left for a decode row."""
        boundaries = self.prompt_length - 1, self.prefill_length
        return min((at for at in boundaries if at > self.num_computed), default=len(self.tokens) - 1)

    def append(self, token_id: int, logprobs: TokenLogprobs | None = None) -> None:
        if logprobs is not None:
            self.unreported_logprobs[self.num_generated] = logprobs
        self.tokens.append(token_id)

    def set_tokens(self, tokens: list[int]) -> None:
        self.tokens[:], self._token_array = tokens, self._token_array[:0]

    def token_array(self) -> Int32s:
        """Return `tokens` as an array, for the sampler's penalties. Only the new tokens are converted."""
        new = np.array(self.tokens[len(self._token_array) :], np.int32)
        self._token_array = np.concatenate([self._token_array, new])
        return self._token_array


class Request:
    """One caller's sequences. An error ends them all."""

    def __init__(
        self,
        sequences: Iterable[Sequence],
        layout: CacheLayout,
        *,
        lockstep: bool = False,
        keep_cache: bool = False,
        evict_windows: bool = True,
        use_prefix_cache: bool = True,
    ) -> None:
        """In `lockstep` the sequences get and lose their memory together, because the caller waits for a token of each.
        `keep_cache` and `evict_windows` are as in `SequenceCache`."""
        self.sequences, self.layout = list(sequences), layout
        self.lockstep, self.use_prefix_cache = lockstep, use_prefix_cache
        self.sequences_by_prompt: dict[Prompt, list[Sequence]] = defaultdict(list)
        for index, sequence in enumerate(self.sequences):
            self.sequences_by_prompt[sequence.prompt].append(sequence)
            initial = sequence.prompt.past or CacheState.empty(layout)
            sequence.index = index
            sequence.cache = SequenceCache(sequence.tokens, sequence.prompt_length, initial, keep_cache, evict_windows)
            sequence.cache.media = {range(span.start, span.stop): span.digest for span in sequence.prompt.media}
        self.waiting = deque(self.sequences)
        """The sequences that have no memory: new ones, and those that were preempted."""
        self.running: list[Sequence] = []
        self.updated: dict[Sequence, None] = {}
        """An ordered set of the sequences that may have tokens to report."""
        self.error: Exception | None = None

    @property
    def finished(self) -> bool:
        """Whether every sequence has ended without an error."""
        return self.error is None and not self.running and not self.waiting

    def take_outputs(self) -> list[StepOutput]:
        """Return the tokens that were generated since the last call."""
        outputs = []
        for sequence in self.updated:
            total = sequence.num_generated
            for at in range(sequence.num_reported, total):
                token_id, logprobs = (
                    sequence.tokens[sequence.prompt_length + at],
                    sequence.unreported_logprobs.pop(at, None),
                )
                finish_reason = sequence.finish_reason if at == total - 1 else None
                outputs.append(StepOutput(sequence.index, token_id, logprobs, finish_reason, sequence.cache.num_reused))
            sequence.num_reported = total
        self.updated = {}
        return outputs
