"""Decides how many draft tokens a step verifies, for speculative decoding.

A decode step with few rows is bound by memory, so further rows are cheap. Each costs a tenth of a step on a processor
with arithmetic to spare, and most of a step on another.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

MAX_DRAFT_ROWS = 16
"""The maximum number of rows in a step with drafts. Beyond it, every processor is bound by arithmetic."""
ESTIMATE_DECAY = 0.95
"""How much of an estimated acceptance rate remains after one more observation."""
TIMING_LIFETIME_STEPS = 512  # Costs change with the lengths of the sequences and with the machine's load.
MIN_SPEEDUP = 1.04  # A smaller expected gain is within the error of the probabilities and the timings.
UNTIMED_COST_DISCOUNT = 0.9  # A step size that has not been timed is assumed to be a little cheap, so that it is tried.
_KEPT_TIMINGS = 16  # Enough to outlast a burst of other work on the machine.


class _Timings:
    """The recent times of work on each number of rows. The shortest counts: noise only adds time, as does recording a
    plan for a new size."""

    def __init__(self) -> None:
        self._last: dict[int, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=_KEPT_TIMINGS))
        self._shortest: dict[int, tuple[float, int]] = {}
        """The time, and the number of the step from which fewer than two timings are recent."""

    def add(self, rows: int, step: int, seconds: float) -> None:
        last = self._last[rows]
        last.append((step, seconds))
        recent = [time for at, time in last if step - at < TIMING_LIFETIME_STEPS]
        self._shortest[rows] = min(recent), last[-2][0] + TIMING_LIFETIME_STEPS if len(recent) > 1 else 0

    def shortest(self, rows: int, step: int) -> float | None:
        seconds, expiry = self._shortest.get(rows, (0.0, 0))
        return seconds if step < expiry else None


class Choice(NamedTuple):
    num_tokens: int
    """How many draft tokens to verify."""
    rate: float
    """The expected tokens for each unit of cost."""


class DraftCosts:
    """Costs are in seconds if steps are timed, and else in one-row steps."""

    def __init__(self, row_cost: float | None) -> None:
        """`row_cost` is the cost of a further row, as a share of a one-row step. If None, steps are timed."""
        self._row_cost, self._num_steps = row_cost, 0
        self._step_timings, self._pass_timings = _Timings(), _Timings()

    @property
    def uses_clock(self) -> bool:
        return self._row_cost is None

    def record(self, rows: int, seconds: float) -> None:
        self._num_steps += 1
        if rows <= MAX_DRAFT_ROWS:
            self._step_timings.add(rows, self._num_steps, seconds)

    def record_pass(self, rows: int, seconds: float) -> None:
        """Record the time in which a draft model or a prediction head has guessed a token for so many sequences."""
        self._pass_timings.add(rows, self._num_steps, seconds)

    def step_cost(self, rows: int) -> float | None:
        """Return the cost of a decode step, or None if it has not been timed lately."""
        if self._row_cost is not None:
            return 1 + self._row_cost * (rows - 1)
        return self._step_timings.shortest(rows, self._num_steps)

    def pass_cost(self, rows: int) -> float | None:
        """Return the cost of such a pass, or None if it has not been timed lately, or if no clock is used."""
        return self._pass_timings.shortest(rows, self._num_steps) if self.uses_clock else None

    def best_choice(self, rows: int, accept_probs: Sequence[float], drafting_cost: float = 0.0) -> Choice:
        """Return how many draft tokens, added to a step of `rows`, give the most tokens a second.

        `accept_probs` are those of the candidates, likeliest first. `drafting_cost` is that of guessing them."""
        if (plain := self.step_cost(rows)) is None:
            return Choice(0, 0.0)
        timed = self._larger_steps(rows)
        tokens, best = float(rows), Choice(0, MIN_SPEEDUP * rows / (plain + drafting_cost))
        for count, accept_prob in enumerate(accept_probs, 1):
            tokens += accept_prob
            untimed = count not in timed and count * _row_cost(rows, plain, timed, count) * UNTIMED_COST_DISCOUNT
            cost = drafting_cost + timed.get(count, plain + untimed)
            if tokens / cost > best.rate:
                best = Choice(count, tokens / cost)
        return best

    def row_cost(self, rows: int, count: int) -> float:
        """Return the cost of each of `count` draft tokens that are added to a step of `rows`, or 0 if it is unknown."""
        return _row_cost(rows, self.step_cost(rows) or 0.0, self._larger_steps(rows), count)

    def _larger_steps(self, rows: int) -> dict[int, float]:
        """Return the known costs of steps, by how many rows they have beyond `rows`. A size that seems to cost more
        than a larger one was timed at a bad moment, and would never be tried again."""
        costs, least = {}, math.inf
        for size in range(MAX_DRAFT_ROWS, rows, -1):
            if cost := self.step_cost(size):
                costs[size - rows] = least = min(least, cost)
        return costs


def _row_cost(rows: int, plain: float, timed: dict[int, float], count: int) -> float:
    nearest = min(timed, key=lambda size: (abs(size - count), size), default=0)
    return max(timed[nearest] - plain, 0) / nearest if nearest else 0.1 * plain / rows
