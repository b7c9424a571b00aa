"""Runs embedders and rerankers for the server. The inputs of all waiting requests share padded batches."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..engine.sampler import NOT_FINITE
from .worker import Listeners

MAX_STEP_TOKENS = 2048  # With padding. Enough to be compute-bound, and few enough to keep nobody waiting.
Compute = Callable[[dict[str, Any]], torch.Tensor]
"""Maps the features of a right-padded batch to results of shape `[rows, width]`."""


@dataclass(frozen=True)
class Row:
    """The features of one input."""

    per_token: dict[str, list[int]]
    settings: tuple[tuple[str, Any], ...] = ()
    """Features that hold for a whole batch, such as the prompt's length. Only rows that agree on them share one."""

    def __len__(self) -> int:
        return len(self.per_token["input_ids"])


@dataclass(frozen=True)
class Inputs:
    """A job whose listener is told `(index, result)` for each row."""

    rows: list[Row]


class Encoding:
    def __init__(self, compute: Compute, pad_token_id: int | None, device: torch.device) -> None:
        """Without a `pad_token_id`, every row runs alone."""
        self._compute, self._pad_token_id, self._device = compute, pad_token_id, device
        self.jobs: dict[int, deque[tuple[int, Row]]] = {}

    def add(self, key: int, job: Inputs) -> None:
        self.jobs[key] = deque(sorted(enumerate(job.rows), key=lambda numbered: len(numbered[1])))

    def cancel(self, key: int, choice: int | None = None) -> None:
        del self.jobs[key]

    def step(self, listeners: Listeners) -> bool:
        batches = defaultdict(list)
        for key, index, row in self._take():
            batches[row.settings].append((key, index, row))
        for batch in batches.values():
            self._run(batch, listeners)
        return True

    def _run(self, batch: list[tuple[int, int, Row]], listeners: Listeners) -> None:
        try:
            results = self._compute(self._collate([row for _, _, row in batch])).float().cpu()
        except Exception as error:
            for key, _, _ in batch:
                listeners.tell(key, error)
                self.jobs.pop(key, None)
            return
        for (key, index, _), result in zip(batch, results, strict=True):
            listeners.tell(key, (index, result.numpy()) if result.isfinite().all() else FloatingPointError(NOT_FINITE))

    def _take(self) -> list[tuple[int, int, Row]]:
        """Take a row from each job in turn, so that a large job holds up no other."""
        taken: list[tuple[int, int, Row]] = []
        longest = 0
        while self.jobs:
            key, rows = next(iter(self.jobs.items()))
            longest = max(longest, len(rows[0][1]))
            if taken and (self._pad_token_id is None or (len(taken) + 1) * longest > MAX_STEP_TOKENS):
                break
            taken.append((key, *rows.popleft()))
            del self.jobs[key]
            if rows:
                self.jobs[key] = rows
        return taken

    def _collate(self, rows: list[Row]) -> dict[str, Any]:
        features = dict(rows[0].settings)
        for name in dict.fromkeys(name for row in rows for name in row.per_token):
            values = [torch.tensor(row.per_token.get(name) or [0] * len(row)) for row in rows]
            padding = (self._pad_token_id or 0) if name == "input_ids" else 0
            features[name] = pad_sequence(values, batch_first=True, padding_value=padding).to(self._device)
        return features
