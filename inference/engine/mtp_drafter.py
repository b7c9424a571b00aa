"""Decides when a model's multi-token prediction (MTP) head drafts, and how many tokens.

Unlike prompt lookup, a guess of the head costs a pass through its layer and the LM head. So the choice is made before
guessing, from the share of its earlier guesses that were right. Every guess is scored when the true token comes,
whether or not a step verified it. A head that does not pay runs only as a rare probe, which keeps that share current.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from typing import NamedTuple

import torch

from ..cache.mtp import MtpCache
from .draft_costs import ESTIMATE_DECAY, MAX_DRAFT_ROWS
from .mtp_passes import guess_tokens
from .request import DraftToken, Sequence
from .runner import Runner

MAX_DEPTH = 4
"""The most tokens that the head guesses in a row. It is trained to guess one, and each further one is less likely."""
MAX_SEQUENCES = MAX_DRAFT_ROWS // 2
"""With more running sequences than this, a step has too few spare rows for the head to pay."""
PROBE_SHARE = 0.005
"""The share of the decoding time that probes may take."""
_PROBE_WEIGHT = 0.25  # Probes are far apart, so each says more than the old estimate does.
_MIN_ACCEPT_PROB = 0.25  # Below this the head pays on no processor, so its costs need not be weighed.
_UNTIMED_DISCOUNT = 0.5  # A head that has not been timed is assumed to be cheap, so that it is tried.
_HOST_COST = 0.05  # The assumed cost of preparing a pass and waiting for it, as a share of a step.


@dataclass
class _Acceptance:
    """The probabilities that the head's first guess is right, and that a later one is if those before it were."""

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
    """The passes of the head before one step."""

    sequences: list[Sequence]
    depth: int
    cost_each: float


class MtpDrafter:
    """Serves all the sequences of an engine, so a new request starts from what earlier ones have shown."""

    def __init__(self, runner: Runner, head: Runner) -> None:
        self._runner, self._head = runner, head
        self._greedy, self._sampled = _Acceptance(), _Acceptance()
        model = runner.model
        lm_head_share = (model.head.nbytes if model.head else 0) / model.store.nbytes
        self._assumed_cost = 1 / len(model.stack.layers) + lm_head_share + _HOST_COST
        """The cost of a pass as a share of a step, where it has not been timed."""
        self._idle_steps, self._probed = 0, False

    def is_promising(self, sequence: Sequence) -> bool:
        return self._acceptance(sequence).first >= _MIN_ACCEPT_PROB

    def improve(self, drafts: dict[Sequence, list[DraftToken]], limits: dict[Sequence, int], spare_rows: int) -> float:
        """Run the head if that is expected to pay, and put its guesses into `drafts` where they are likelier.

        `drafts` has every sequence of the step, and `limits` the most tokens that each may draft. Return the cost of
        the head's passes, in the units of `DraftCosts`."""
        ready, depth, pass_cost = self.plan(drafts, limits, spare_rows)
        if not depth:
            return 0.0
        self._idle_steps, started = 0, time.perf_counter()
        try:
            num_rows = guess_tokens(self._head, ready, depth)
        except (MemoryError, torch.OutOfMemoryError):  # None is set aside for the head, and no result depends on it.
            for sequence in ready:
                sequence.cache.mtp = MtpCache()
            return 0.0
        if num_rows <= MAX_DRAFT_ROWS:  # Catching up on more is not the usual cost.
            self._runner.draft_costs.record_pass(len(ready), (time.perf_counter() - started) / depth)
        for sequence in ready:
            guess = takewhile(range(self._runner.model.vocabulary).__contains__, sequence.cache.mtp.guess)
            probs = self._acceptance(sequence).probs(min(depth, limits[sequence]))
            drafts[sequence] = _likelier(drafts[sequence], list(map(DraftToken, guess, probs)))
        return depth * pass_cost

    def plan(self, drafts: dict[Sequence, list[DraftToken]], limits: dict[Sequence, int], spare_rows: int) -> Passes:
        """Decide whether the head should run in this step, because that pays or to probe it."""
        for sequence in drafts:
            self._score_last_guess(sequence)
        ready = [seq for seq in drafts if limits[seq] > 0 and seq.cache.mtp.reaches(len(seq.tokens) - 1)]
        costs = self._runner.draft_costs
        if not ready or (step_cost := costs.step_cost(len(drafts))) is None:
            return Passes([], 0, 0.0)
        timed_cost = costs.pass_cost(len(ready))
        pass_cost = probe_cost = timed_cost or self._assumed_cost * step_cost
        if timed_cost is None and costs.uses_clock:
            pass_cost *= _UNTIMED_DISCOUNT
        depth = self._best_depth(drafts, {seq: limits[seq] for seq in ready}, spare_rows, pass_cost)
        self._idle_steps += 1
        self._probed = not depth and self._idle_steps * step_cost * PROBE_SHARE >= probe_cost
        return Passes(ready, depth or int(self._probed), pass_cost)

    def _acceptance(self, sequence: Sequence) -> _Acceptance:
        return self._sampled if sequence.params.temperature else self._greedy

    def _score_last_guess(self, sequence: Sequence) -> None:
        cache = sequence.cache.mtp
        if cache.guess and (true_ids := sequence.tokens[cache.guess_start :]):
            hits = [guessed == true for guessed, true in zip(cache.guess, true_ids, strict=False)]
            scored = hits[: hits.index(False) + 1] if False in hits else hits
            self._acceptance(sequence).observe(scored, _PROBE_WEIGHT if self._probed else 1 - ESTIMATE_DECAY)
            cache.guess = []

    def _best_depth(
        self, drafts: dict[Sequence, list[DraftToken]], limits: dict[Sequence, int], spare_rows: int, pass_cost: float
    ) -> int:
        """Return how many passes give the most tokens a second. `limits` has the sequences that can take part."""

        def rate(depth: int) -> float:
            probs: list[float] = []
            for sequence, draft in drafts.items():
                guessed = self._acceptance(sequence).probs(min(depth, limits.get(sequence, 0)))
                probs += map(max, zip_longest(guessed, (token.accept_prob for token in draft), fillvalue=0.0))
            likeliest = sorted(probs, reverse=True)[:spare_rows]
            return self._runner.draft_costs.best_choice(len(drafts), likeliest, depth * pass_cost).rate

        if not any(map(self.is_promising, limits)):
            return 0
        depth, best = 0, rate(0)
        while depth < MAX_DEPTH and (deeper := rate(depth + 1)) > best:
            depth, best = depth + 1, deeper
        return depth


def _likelier(other: list[DraftToken], guessed: list[DraftToken]) -> list[DraftToken]:
    """Choose between another drafter's tokens and the head's. If one draft continues the other, join them."""
    if all(first.token_id == second.token_id for first, second in zip(other, guessed, strict=False)):
        return [max(pair, key=_accept_prob) for pair in zip_longest(other, guessed, fillvalue=DraftToken(0, 0.0))]
    return other if _expected_tokens(other[: len(guessed)]) > _expected_tokens(guessed) else guessed


def _accept_prob(token: DraftToken) -> float:
    return token.accept_prob


def _expected_tokens(draft: Iterable[DraftToken]) -> float:
    return sum(map(_accept_prob, draft))
