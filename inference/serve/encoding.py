"""Embeddings and reranking scores for the server. The inputs of all waiting requests share padded passes."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..engine.sequence import NOT_FINITE
from .worker import Listeners

_PASS_TOKENS = 2048  # With padding. Enough to be bound by arithmetic, and few enough to keep nobody waiting.
Row = Mapping[str, list[int]]
"""One input, as a tokenizer gives it."""
Compute = Callable[[dict[str, torch.Tensor]], torch.Tensor]
"""From a right-padded batch to `[rows, width]`."""


@dataclass(frozen=True)
class Inputs:
    """Its listener is told `(index, result)` for each row."""

    rows: list[Row]


class Encoding:
    def __init__(self, compute: Compute, padding: int, device: torch.device) -> None:
        self._compute, self._padding, self._device = compute, padding, device
        self.jobs: dict[int, deque[tuple[int, Row]]] = {}

    def add(self, key: int, job: Inputs) -> None:
        self.jobs[key] = deque(sorted(enumerate(job.rows), key=lambda each: len(each[1]["input_ids"])))

    def cancel(self, key: int) -> None:
        del self.jobs[key]

    def step(self, listeners: Listeners, arrived: Callable[[], bool]) -> bool:
        taken = self._take()
        try:
            results = self._compute(self._padded([row for _, _, row in taken])).float().cpu()
        except Exception as error:
            for key, _, _ in taken:
                listeners.tell(key, error)
                self.jobs.pop(key, None)
            return True
        for (key, index, _), result in zip(taken, results, strict=True):
            listeners.tell(key, (index, result.numpy()) if result.isfinite().all() else FloatingPointError(NOT_FINITE))
        return True

    def _take(self) -> list[tuple[int, int, Row]]:
        """A row from each job in turn, so that a large one holds up no other."""
        taken: list[tuple[int, int, Row]] = []
        longest = 0
        while self.jobs:
            key, rows = next(iter(self.jobs.items()))
            longest = max(longest, len(rows[0][1]["input_ids"]))
            if taken and (len(taken) + 1) * longest > _PASS_TOKENS:
                break
            taken.append((key, *rows.popleft()))
            del self.jobs[key]
            if rows:
                self.jobs[key] = rows
        return taken

    def _padded(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        batch = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            columns = [torch.tensor(row.get(name) or [0] * len(row["input_ids"])) for row in rows]
            batch[name] = pad_sequence(columns, True, self._padding if name == "input_ids" else 0).to(self._device)
        return batch


def relevance(model: Any) -> Compute:
    """A reranker's probability that the document answers the query."""

    def compute(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits = model(**batch).logits.float()
        return logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)[:, 1:]

    return compute
