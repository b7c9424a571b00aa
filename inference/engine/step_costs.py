"""How many drafted tokens are worth their rows.

A row beside the first costs a tenth of a step on a processor with arithmetic to spare, and most of one on another.
"""

from collections import deque
from collections.abc import Sequence

MOST_ROWS = 16
"""Of a step with drafts. Beyond them every processor is bound by arithmetic."""
_FRESH_STEPS = 512  # Costs change with the lengths of the sequences and with the machine's load.
_LEAST_GAIN = 1.04  # The chances and the times are no surer.
_HOPE = 0.9  # A size that has not been timed gets its try: its rows are taken to cost this much of the nearest one's.


class StepCosts:
    def __init__(self, row_cost: float | None) -> None:
        """`row_cost` is a share of a step of one row. Without it, the steps' own times count."""
        self._row_cost, self._steps = row_cost, 0
        self._timings: dict[int, deque[tuple[int, float]]] = {}

    def record(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if rows <= MOST_ROWS:
            self._timings.setdefault(rows, deque(maxlen=3)).append((self._steps, seconds))

    def worthwhile(self, rows: int, chances: Sequence[float]) -> int:
        """How many more rows give the most tokens a second, if each adds a token with these falling chances."""
        if (plain := self._cost(rows)) is None:
            return 0
        timed = {size - rows: cost for size in range(rows + 1, MOST_ROWS + 1) if (cost := self._cost(size))}
        tokens, best, best_rate = float(rows), 0, _LEAST_GAIN * rows / plain
        for count, chance in enumerate(chances, 1):
            tokens += chance
            near = min(timed, key=lambda each: abs(each - count), default=0)
            row_cost = max(timed[near] - plain, 0) / near if near else 0.1 * plain / rows
            if (rate := tokens / timed.get(count, plain + count * row_cost * _HOPE)) > best_rate:
                best, best_rate = count, rate
        return best

    def _cost(self, rows: int) -> float | None:
        """Noise only adds time, as does the recording of a plan in the first step of its size."""
        if self._row_cost is not None:
            return 1 + self._row_cost * (rows - 1)
        fresh = [seconds for step, seconds in tuple(self._timings.get(rows, ())) if self._steps - step < _FRESH_STEPS]
        return min(fresh) if len(fresh) > 1 else None
