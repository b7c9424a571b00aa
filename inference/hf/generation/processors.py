"""Runs transformers' logits processors in torch: for beam search, and where the native sampler has no counterpart."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers

from ...engine.request import Sequence
from ...engine.sampler import Sampler
from ...ops.plan.sample_batch import Sample


class TorchProcessors:
    def __init__(self, processors: Iterable[Any]) -> None:
        self._steps = [
            _fast_ban(processor) or transformers.LogitsProcessorList([processor]) for processor in processors
        ]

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


def _fast_ban(processor: Any) -> _Ban | None:
    if (minimum := minimum_length(processor)) is not None:
        return _Ban(processor.eos_token_id, lambda length: length < minimum)
    if type(processor) is transformers.SuppressTokensLogitsProcessor:
        return _Ban(processor.suppress_tokens, lambda length: True)
    if type(processor) is transformers.SuppressTokensAtBeginLogitsProcessor:
        return _Ban(processor.begin_suppress_tokens, lambda length: length == processor.begin_index, False)
    return None
