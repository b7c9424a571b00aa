"""Translates transformers' logits processors and stopping criteria to `SamplingParams`, as far as they have fields."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
import transformers

from ...engine.request import SamplingParams
from ...ops.plan.sample_batch import LogitBias
from .processors import TorchProcessors, minimum_length
from .sharded import FirstRanksScores
from .stock_loop import NeedsStockLoop
from .structured import GrammarProcessor

# In the order in which the native sampler applies them.
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_BIAS_PROCESSORS = (transformers.SequenceBiasLogitsProcessor, transformers.NoBadWordsLogitsProcessor)


class StopRules:
    """The maximum length and the stop tokens, which the engine checks, and the criteria that need torch."""

    def __init__(self, criteria: Any, max_length: int) -> None:
        self.token_ids: frozenset[int] = frozenset()
        self.criteria = transformers.StoppingCriteriaList()
        lengths = []
        for criterion in criteria:
            if type(criterion) is transformers.MaxLengthCriteria:
                lengths.append(criterion.max_length)
            elif type(criterion) is transformers.EosTokenCriteria:
                self.token_ids |= set(_ids(criterion.eos_token_id))
            elif hasattr(criterion, "eos_token_id"):
                raise NeedsStockLoop(f"{type(criterion).__name__}, a criterion with end tokens of its own")
            else:
                self.criteria.append(criterion)
        self.max_length = min(lengths, default=max_length)


def split_processors(
    processors: Any,
    params: SamplingParams,
    prompt_length: int,
    padding: list[int],
    vocabulary: int,
    keep_in_torch: bool,
) -> tuple[SamplingParams, TorchProcessors]:
    """Turn processors into fields of `params`. Return those, and the processors that must run in torch.

    `prompt_length` includes each row's left `padding`. `keep_in_torch` is for a caller who wants the scores after all
    processors, which the native sampler never forms."""
    remaining = [processor for processor in processors if type(processor) is not FirstRanksScores]  # Ours share tokens.
    if not keep_in_torch:
        for kind, name in reversed(_WARPERS.items()):
            if params.temperature and remaining and type(remaining[-1]) is kind and _only_truncates(remaining[-1]):
                params = replace(params, **{name: getattr(remaining.pop(), name)})
        fields = _NativeFields(params, prompt_length, padding, vocabulary)
        # If one processor needs torch, the caller's thread has the logits anyway, and runs the others too.
        if all(map(fields.take, reversed(remaining))) and not fields.may_ban_every_token:
            bias = LogitBias(fields.biases) if fields.biases else None
            params, remaining = replace(params, **fields.values, logit_bias=bias), []
    return replace(params, return_logits=bool(remaining)), TorchProcessors(remaining)


class _NativeFields:
    """Collects processors from the last to the first."""

    def __init__(self, params: SamplingParams, prompt_length: int, padding: list[int], vocabulary: int) -> None:
        self._padding = padding
        self._stop_token_ids, self._prompt_length, self._vocabulary = params.stop_token_ids, prompt_length, vocabulary
        self.values: dict[str, Any] = {"min_new_tokens": 0, "banned_first_token_ids": ()}
        self.biases: dict[int, float] = defaultdict(float)

    @property
    def may_ban_every_token(self) -> bool:
        """Greedy decoding then takes token 0 in transformers, where the native sampler reports an error."""
        banned = {token_id for token_id, bias in self.biases.items() if bias == -math.inf}
        if "new_token_mask" in self.values:
            return bool(banned or self.values["min_new_tokens"] > 0 or self.values["banned_first_token_ids"])
        return len(banned.union(self._stop_token_ids, self.values["banned_first_token_ids"])) >= self._vocabulary

    def take(self, processor: Any) -> bool:
        """Add a processor that comes before those taken so far. Return false if the sampler cannot stand for it."""
        kind, values = type(processor), self.values
        if (length := minimum_length(processor)) is not None and set(
            _ids(processor.eos_token_id)
        ) == self._stop_token_ids:
            values["min_new_tokens"] = max(values["min_new_tokens"], length - self._prompt_length)
        elif kind is transformers.SuppressTokensAtBeginLogitsProcessor and processor.begin_index == self._prompt_length:
            values["banned_first_token_ids"] += tuple(_ids(processor.begin_suppress_tokens))
        elif kind is transformers.SuppressTokensLogitsProcessor:
            self.biases |= dict.fromkeys(_ids(processor.suppress_tokens), -math.inf)
        elif kind in _BIAS_PROCESSORS and all(map(self._is_native_bias, processor.sequence_bias.items())):
            for (token_id,), bias in processor.sequence_bias.items():
                self.biases[token_id] += bias
        elif kind is transformers.RepetitionPenaltyLogitsProcessor and "repetition_penalty" not in values:
            ignored = getattr(processor, "prompt_ignore_length", None)
            if _ids(torch.as_tensor(0 if ignored is None else ignored).expand(len(self._padding))) != self._padding:
                return False  # The sampler counts all of a prompt, and none of its padding.
            values["repetition_penalty"] = processor.penalty
        elif kind is GrammarProcessor:
            values["new_token_mask"] = processor.new_mask
        else:
            return False
        return True

    def _is_native_bias(self, item: tuple[tuple[int, ...], float]) -> bool:
        """The sampler adds biases after the repetition penalty. Only for a ban does the order not matter."""
        token_ids, bias = item
        in_order = bias == -math.inf or (math.isfinite(bias) and "repetition_penalty" not in self.values)
        return len(token_ids) == 1 and token_ids[0] < self._vocabulary and in_order


def _ids(tensor: torch.Tensor) -> list[int]:
    return tensor.flatten().long().tolist()


def _only_truncates(warper: Any) -> bool:
    return getattr(warper, "min_tokens_to_keep", 1) == 1 and getattr(warper, "filter_value", -torch.inf) == -torch.inf
