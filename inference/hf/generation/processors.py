"""Runs transformers' logits processors in torch: for beam search, and where the native sampler has no counterpart."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers

from ...engine.request import Sequence
from ...engine.sampler import Sampler
from ...ops.plan.sample_batch import Sample


class TorchProcessors:
    def __init__(self, processors: Iterable[Any]) -> None:
        self._steps = [_faster(processor) or _as_step(processor) for processor in processors]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for step in self._steps:
            scores = step(ids, scores)
        return scores


def sample_scores(sampler: Sampler, scores: torch.Tensor, sequences: list[Sequence]) -> list[Sample]:
    """Choose each sequence's token from the scores that processors have made of its logits."""
    if not sequences[0].params.temperature:  # A processor may force a token with inf, or rule out all of them.
        limit = torch.finfo(torch.float32).max
        scores = scores.float().clamp(-limit, limit)
    return sampler.sample(scores, sequences)


def minimum_length(processor: Any) -> int | None:
    """Return the length up to which the processor bans the end tokens, if that is what it does."""
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return int(processor.min_length)
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    return None


class _Ban:
    """Bans tokens faster than transformers, which at every step looks up the whole vocabulary among them."""

    def __init__(self, token_ids: torch.Tensor, applies_at: Callable[[int], bool], always_copies: bool = True) -> None:
        """`always_copies` follows the processor that it stands for: a later one may edit the scores in place."""
        self._token_ids, self._applies_at, self._always_copies = token_ids.flatten().long(), applies_at, always_copies
        self._valid_ids: torch.Tensor | None = None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._applies_at(ids.shape[1]):
            return scores.clone() if self._always_copies else scores
        if self._valid_ids is None:
            is_valid = (self._token_ids >= 0) & (self._token_ids < scores.shape[1])
            self._valid_ids = self._token_ids[is_valid].to(scores.device)
        return scores.index_fill(1, self._valid_ids, -torch.inf)


class _TimestampRules:
    """Stands for Whisper's timestamp processor, which makes several masks and a softmax over the whole vocabulary."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rules, scores = self._processor, scores.clone()
        first = rules.timestamp_begin
        scores[:, rules.no_timestamps_token_id] = -torch.inf
        for row, tokens in enumerate(ids[:, rules.begin_index :].tolist()):
            for start, stop in self._banned(tokens):
                scores[row, start:stop] = -torch.inf
        # If the timestamps together outweigh each other token, one of them must follow.
        if rules._detect_timestamp_from_logprob and first < scores.shape[1]:
            times, others = scores[:, first:], scores[:, :first]
            margin = math.log(times.shape[1]) + 1  # Their sum is less than this above the best of them.
            for row, (time, other) in enumerate(zip(times.amax(1).tolist(), others.amax(1).tolist(), strict=True)):
                if time + margin > other and times[row].logsumexp(0) > other:
                    others[row] = -torch.inf
        return scores

    def _banned(self, tokens: list[int]) -> Iterator[tuple[int, int | None]]:
        """Yield the ranges of tokens that cannot follow. A segment is a time, some text and a later time."""
        rules, first = self._processor, self._processor.timestamp_begin
        if not tokens:
            yield 0, first
            if rules.max_initial_timestamp_index is not None:
                yield first + rules.max_initial_timestamp_index + 1, None
        elif tokens[-1] < first:
            if latest := next((token for token in reversed(tokens) if token >= first), None):
                yield first, latest + 1
        elif len(tokens) == 1 or tokens[-2] >= first:
            yield first, None
        else:  # A segment has ended, and the next may begin at the same time.
            yield from ((0, rules.eos_token_id), (first, tokens[-1]))


def _as_step(processor: Any) -> Any:
    """transformers' list inspects a processor at every token, only to refuse one that has more parameters."""
    takes_more = len(inspect.signature(processor.__call__).parameters) > 2
    return transformers.LogitsProcessorList([processor]) if takes_more else processor


def _faster(processor: Any) -> _Ban | _TimestampRules | None:
    if type(processor) is transformers.WhisperTimeStampLogitsProcessor and type(processor.eos_token_id) is int:
        return _TimestampRules(processor)
    if (minimum := minimum_length(processor)) is not None:
        return _Ban(processor.eos_token_id, lambda length: length < minimum)
    if type(processor) is transformers.SuppressTokensLogitsProcessor:
        return _Ban(processor.suppress_tokens, lambda length: True)
    if type(processor) is transformers.SuppressTokensAtBeginLogitsProcessor:
        return _Ban(processor.begin_suppress_tokens, lambda length: length == processor.begin_index, False)
    return None
