"""transformers' logits processors and stopping criteria, split into those that we do faster and the rest."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from ...ops.plan.sample import Sampling
from ...runtime.abi import MAX_BANNED
from .lockstep import FirstRanksScores
from .processors import Processors, minimum_length

# In the order in which our sampler applies them.
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


class NeedsStockLoop(Exception):
    """Raised before any token is made or streamed. Its message is the reason."""


class Choice:
    """The processors at the end of the list become our sampler's settings. Those before them run in torch."""

    def __init__(self, processors: Any, config: Any) -> None:
        self.scores: tuple[torch.Tensor, ...] | None = None
        self.logits: tuple[torch.Tensor, ...] | None = None
        if config.return_dict_in_generate:
            self.scores, self.logits = () if config.output_scores else None, () if config.output_logits else None
        # Our loop shares the first rank's picks instead of its scores.
        rest = [each for each in processors if type(each) is not FirstRanksScores]
        sampling = Sampling(temperature=1.0 if config.do_sample else 0.0)
        self.banned_until, banned = 0, None
        if self.scores is None:  # Scores are the logits after every processor, which our sampler never forms.
            for kind, name in reversed(_WARPERS.items()):
                if config.do_sample and rest and type(rest[-1]) is kind and _only_cuts(rest[-1]):
                    sampling = replace(sampling, **{name: getattr(rest.pop(), name)})
            while rest and (until := minimum_length(rest[-1])) is not None:
                tokens = tuple(rest[-1].eos_token_id.flatten().tolist())
                if len(tokens) > MAX_BANNED or banned not in (None, tokens):
                    break
                self.banned_until, banned = max(self.banned_until, until), tokens
                rest.pop()
        self.sampling = replace(sampling, banned=banned or ())
        self._processors = Processors(rest)
        self.needs_logits = bool(rest) or self.scores is not None or self.logits is not None

    def process(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """From `[rows, vocabulary]` logits to what the sampler is to draw from."""
        logits = logits.to(ids.device)
        scores = self._processors(ids, logits)
        if self.logits is not None:
            self.logits += (logits,)
        if self.scores is not None:
            self.scores += (scores,)
        if self.sampling.temperature:
            return scores.clone() if self.logits is not None else scores  # The sampler writes its bans there.
        limit = torch.finfo(torch.float32).max  # A processor may force a token with inf, or rule out all of them.
        return scores.float().clamp(-limit, limit)


def _only_cuts(warper: Any) -> bool:
    return getattr(warper, "min_tokens_to_keep", 1) == 1 and getattr(warper, "filter_value", -torch.inf) == -torch.inf


class Stop:
    """The length and the end tokens, which are checked without torch, and the other criteria."""

    def __init__(self, criteria: Any, length: int) -> None:
        self.tokens: frozenset[int] = frozenset()
        self.others = transformers.StoppingCriteriaList()
        lengths = []
        for criterion in criteria:
            if type(criterion) is transformers.MaxLengthCriteria:
                lengths.append(criterion.max_length)
            elif type(criterion) is transformers.EosTokenCriteria:
                self.tokens |= set(criterion.eos_token_id.flatten().tolist())
            elif hasattr(criterion, "eos_token_id"):
                raise NeedsStockLoop(f"{type(criterion).__name__}, a criterion with end tokens of its own")
            else:
                self.others.append(criterion)
        self.length = min(lengths, default=length)
