"""Decides when a draft model or a multi-token prediction head guesses, and how many tokens.

Unlike prompt lookup, each of their guesses costs a pass. So the choice is made before guessing, from the share of the
earlier guesses that were right. Every guess is scored when the true token comes, whether or not a step verified it. A
drafter that does not pay runs only as a rare probe, which keeps that share current.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from typing import NamedTuple

import torch

from .draft_costs import ESTIMATE_DECAY, MAX_DRAFT_ROWS
from .request import DraftToken, Sequence
from .runner import Runner

MAX_SEQUENCES = MAX_DRAFT_ROWS // 2
"""With more running sequences than this, a step has too few spare rows for a pass to pay."""
PROBE_SHARE = 0.005
"""The share of the decoding time that probes may take."""
_PROBE_WEIGHT = 0.25  # Probes are far apart, so each says more than the old estimate does.
_MIN_ACCEPT_PROB = 0.25  # Below this a pass pays on no processor, so its costs need not be weighed.
_UNTIMED_DISCOUNT = 0.5  # A pass that has not been timed is assumed to be cheap, so that it is tried.
_HOST_COST = 0.05  # The assumed cost of preparing a pass and waiting for it, as a share of a step.

Drafts = dict[Sequence, list[DraftToken]]


@dataclass
class _Acceptance:
    """The probabilities that the first guess is right, and that a later one is if those before it were."""

    first: float = 0.7
    later: float = 0.6

    def observe(self, hits: list[bool], weight: float) -> None:
        """Score the start of a guess, up to its first wrong token."""
        self.first += (hits[0] - self.first) * weight
        for hit in hits[1:]:
            self.later += (hit - self.later) * weight
        if hits == [True]:  # Without this drift, longer guesses would never be tried again after a bad run.
            self.later += (self.first - self.later) * 0.01

    def probs(self, depth: int) -> list[float]:
        return [self.first * self.later**ahead for ahead in range(depth)]


class Passes(NamedTuple):
    """A drafter's passes before one step. Costs are in the units of `DraftCosts`."""

    sequences: list[Sequence]
    depth: int = 0
    cost_each: float = 0.0
    rate: float = 0.0
    """The expected tokens for each unit of cost, with these passes."""
    saving: float = 0.0
    """The share of the decoding time that they are expected to save. It is 0 for a probe."""


class LearnedDrafter(ABC):
    """Serves all the sequences of an engine, so a new request starts from what earlier ones have shown."""

    max_depth: int
    probe_passes = 1.0
    """The cost of a probe, in passes."""

    def __init__(self, runner: Runner, relative_cost: float) -> None:
        """`relative_cost` is the share of a step that a pass is assumed to take, where it has not been timed."""
        self._runner, self._assumed_cost = runner, relative_cost + _HOST_COST
        self._acceptances: dict[int, _Acceptance] = defaultdict(_Acceptance)
        self._idle_steps, self._probed = 0, False

    @abstractmethod
    def _can_guess(self, sequence: Sequence) -> bool: ...

    @abstractmethod
    def _guess(self, passes: Passes) -> tuple[Drafts, int]:
        """Run the passes. Return the guesses, and how many passes ran."""

    @abstractmethod
    def _take_hits(self, sequence: Sequence) -> list[bool]:
        """Return `score` of the sequence's last guess, the first time that the true tokens allow it."""

    @abstractmethod
    def _forget(self, sequence: Sequence) -> None:
        """Free the memory that the drafter holds for a sequence."""

    def _catch_up(self, passes: Passes) -> list[Sequence]:
        """Do what must come before the passes, and return the sequences that can take part."""
        return passes.sequences

    def is_promising(self, sequence: Sequence) -> bool:
        return self._acceptance(sequence).first >= _MIN_ACCEPT_PROB

    def improve(self, drafts: Drafts, limits: dict[Sequence, int], spare_rows: int) -> float:
        """Guess if that is expected to pay, and put the guesses into `drafts` where they are likelier.

        `drafts` has every sequence of the step, and `limits` the most tokens that each may draft. Return the cost of
        the passes."""
        passes = planned = self.plan(drafts, limits, spare_rows)
        try:
            if passes.depth and (ready := self._catch_up(passes)) != passes.sequences:
                passes = passes._replace(sequences=ready)
                if not (ready and self._probed):
                    ready_limits = {sequence: limits[sequence] for sequence in ready}
                    passes = self._best_passes(drafts, ready_limits, spare_rows, passes.cost_each)
            if not passes.depth:
                return 0.0
            self._idle_steps = 0
            guesses, num_passes = self._guess(passes)
        except (MemoryError, torch.OutOfMemoryError):  # No result depends on a guess.
            for sequence in planned.sequences:
                self._forget(sequence)
            return 0.0
        for sequence, guess in guesses.items():
            drafts[sequence] = _likelier(drafts[sequence], self._runnable(sequence, guess[: limits[sequence]]))
        return num_passes * passes.cost_each

    def _runnable(self, sequence: Sequence, guess: list[DraftToken]) -> list[DraftToken]:
        """Cut a guess at the first token that the model lacks, or that would end the sequence."""
        vocabulary, ends = range(self._runner.model.vocabulary), sequence.params.ending_token_ids
        return list(takewhile(lambda token: token.token_id in vocabulary and token.token_id not in ends, guess))

    def plan(self, drafts: Drafts, limits: dict[Sequence, int], spare_rows: int) -> Passes:
        """Decide whether to guess in this step, because that pays or as a probe."""
        for sequence in drafts:
            if hits := self._take_hits(sequence):
                self._acceptance(sequence).observe(hits, _PROBE_WEIGHT if self._probed else 1 - ESTIMATE_DECAY)
        ready = {seq: limits[seq] for seq in drafts if limits[seq] > 0 and self._can_guess(seq)}
        costs = self._runner.draft_costs
        if not ready or len(drafts) > MAX_SEQUENCES or (step_cost := costs.step_cost(len(drafts))) is None:
            return Passes([])
        timed_cost = costs.pass_cost(len(ready))
        pass_cost = full_cost = timed_cost or self._assumed_cost * step_cost
        if timed_cost is None and costs.uses_clock:
            pass_cost *= _UNTIMED_DISCOUNT
        passes = Passes(list(ready), 0, pass_cost)
        # Weighing the depths takes a small model's step noticeably longer, so skip it if even free rows would not pay.
        most_tokens = sum(self._acceptance(seq).first for seq in ready if self.is_promising(seq))
        if most_tokens / pass_cost > len(drafts) / step_cost:
            passes = self._best_passes(drafts, ready, spare_rows, pass_cost)
        self._idle_steps += 1
        self._probed = not passes.depth and self._idle_steps * step_cost * PROBE_SHARE >= full_cost * self.probe_passes
        return passes._replace(depth=1) if self._probed else passes

    def _acceptance(self, sequence: Sequence) -> _Acceptance:
        return self._acceptances[temperature_range(sequence)]

    def _best_passes(self, drafts: Drafts, limits: dict[Sequence, int], spare_rows: int, pass_cost: float) -> Passes:
        """Return the passes that give the most tokens a second. `limits` has the sequences that can take part."""

        def rate(depth: int) -> float:
            probs: list[float] = []
            for sequence, draft in drafts.items():
                guessed = self._acceptance(sequence).probs(min(depth, limits.get(sequence, 0)))
                probs += map(max, zip_longest(guessed, map(_accept_prob, draft), fillvalue=0.0))
            likeliest = sorted(probs, reverse=True)[:spare_rows]
            return self._runner.draft_costs.best_choice(len(drafts), likeliest, depth * pass_cost).rate

        depth, best = 0, (without := rate(0))
        while depth < self.max_depth and (deeper := rate(depth + 1)) > best:
            depth, best = depth + 1, deeper
        return Passes(list(limits), depth, pass_cost, best, 1 - without / best)


def temperature_range(sequence: Sequence) -> int:
    """Return 0 for greedy decoding, or up to 4. Each range has its own estimates, as hot samples are hard to guess."""
    return math.ceil(min(sequence.params.temperature / 0.4, 4))


def score(guess: list[int], true_ids: list[int]) -> list[bool]:
    """Return whether each guessed token was right, up to the first that was wrong or that has not come yet."""
    hits = [guessed == true for guessed, true in zip(guess, true_ids, strict=False)]
    return hits[: hits.index(False) + 1] if False in hits else hits


def _likelier(other: list[DraftToken], guessed: list[DraftToken]) -> list[DraftToken]:
    """Choose between another drafter's tokens and the guessed ones. If one draft continues the other, join them."""
    if all(first.token_id == second.token_id for first, second in zip(other, guessed, strict=False)):
        return [max(pair, key=_accept_prob) for pair in zip_longest(other, guessed, fillvalue=DraftToken(0, 0.0))]
    return other if _expected_tokens(other[: len(guessed)]) > _expected_tokens(guessed) else guessed


def _accept_prob(token: DraftToken) -> float:
    return token.accept_prob


def _expected_tokens(draft: Iterable[DraftToken]) -> float:
    return sum(map(_accept_prob, draft))
