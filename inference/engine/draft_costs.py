"""Decides how many draft tokens a step verifies, for speculative decoding.

A decode step with few rows is bound by memory, so further rows are cheap. Each costs a tenth of a step on a processor
with arithmetic to spare, and most of a step on another.
"""

from collections import deque
from collections.abc import Sequence

MAX_DRAFT_ROWS = 16
"""The maximum number of rows in a step with drafts. Beyond it, every processor is bound by arithmetic."""
TIMING_LIFETIME_STEPS = 512  # Costs change with the lengths of the sequences and with the machine's load.
MIN_SPEEDUP = 1.04  # A smaller expected gain is within the error of the probabilities and the timings.
UNTIMED_COST_DISCOUNT = 0.9  # A step size that has not been timed is assumed to be a little cheap, so that it is tried.


class DraftCosts:
    def __init__(self, row_cost: float | None) -> None:
        """`row_cost` is the cost of a further row, as a share of a one-row step. If None, steps are timed."""
        self._row_cost, self._num_steps = row_cost, 0
        self._timings: dict[int, deque[tuple[int, float]]] = {}

    def record(self, rows: int, seconds: float) -> None:
        self._num_steps += 1
        if rows <= MAX_DRAFT_ROWS:
            self._timings.setdefault(rows, deque(maxlen=3)).append((self._num_steps, seconds))

    def best_count(self, rows: int, accept_probs: Sequence[float]) -> int:
        """Return how many draft tokens, added to a step of `rows`, give the most tokens a second.

        `accept_probs` are those of the candidates, likeliest first."""
        if (plain := self._cost(rows)) is None:
            return 0
        timed = {size - rows: cost for size in range(rows + 1, MAX_DRAFT_ROWS + 1) if (cost := self._cost(size))}
        tokens, best, best_rate = float(rows), 0, MIN_SPEEDUP * rows / plain
        for count, accept_prob in enumerate(accept_probs, 1):
            tokens += accept_prob
            nearest = min(timed, key=lambda size: abs(size - count), default=0)
            row_cost = max(timed[nearest] - plain, 0) / nearest if nearest else 0.1 * plain / rows
            if (rate := tokens / timed.get(count, plain + count * row_cost * UNTIMED_COST_DISCOUNT)) > best_rate:
                best, best_rate = count, rate
        return best

    def _cost(self, rows: int) -> float | None:
        """Return the shortest recent time: noise only adds time, as does recording a plan for a new size."""
        if self._row_cost is not None:
            return 1 + self._row_cost * (rows - 1)
        timings = tuple(self._timings.get(rows, ()))
        recent = [seconds for step, seconds in timings if self._num_steps - step < TIMING_LIFETIME_STEPS]
        return min(recent) if len(recent) > 1 else None
