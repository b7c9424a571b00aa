"""Runs transformers' logits processors, and those that only ban tokens in a quicker way.

transformers looks the whole vocabulary up among the banned tokens at every step, which takes as long as a small
decoder does.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers


class Processors:
    def __init__(self, processors: Iterable[Any]) -> None:
        self._each = [_ban(each) or transformers.LogitsProcessorList([each]) for each in processors]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for process in self._each:
            scores = process(ids, scores)
        return scores


def minimum_length(processor: Any) -> int | None:
    """Up to which it bans the end tokens, if that is what it does."""
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return int(processor.min_length)
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    return None


class _Ban:
    def __init__(self, tokens: torch.Tensor, holds_at: Callable[[int], bool]) -> None:
        self._tokens, self._holds_at = tokens.flatten().long(), holds_at
        self._known: torch.Tensor | None = None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._holds_at(ids.shape[1]):
            return scores
        if self._known is None:
            self._known = self._tokens[(self._tokens >= 0) & (self._tokens < scores.shape[1])].to(scores.device)
        return scores.index_fill(1, self._known, -torch.inf)


def _ban(processor: Any) -> _Ban | None:
    if (least := minimum_length(processor)) is not None:
        return _Ban(processor.eos_token_id, lambda length: length < least)
    if type(processor) is transformers.SuppressTokensLogitsProcessor:
        return _Ban(processor.suppress_tokens, lambda length: True)
    if type(processor) is transformers.SuppressTokensAtBeginLogitsProcessor:
        return _Ban(processor.begin_suppress_tokens, lambda length: length == processor.begin_index)
    return None
