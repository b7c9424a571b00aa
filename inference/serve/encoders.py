"""Runs an encoder for the server. The inputs of all waiting requests share padded batches."""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from ..engine import InferenceEngine
from ..engine.sampler import NOT_FINITE
from ..hf.checkpoint import Checkpoint
from ..hf.encoders import models
from ..hf.encoders.batches import Row
from .worker import Listeners, Service


@dataclass(frozen=True)
class Inputs:
    """A job whose listener is told `(index, result)` for each row."""

    rows: list[Row]


class Encoding:
    def __init__(self, model: models.Encoder) -> None:
        self.model, self.tasks = model, model.tasks
        self.jobs: dict[int, deque[tuple[int, Row]]] = {}

    def start(self, engine: InferenceEngine) -> dict[type, Service]:
        """Return the worker's services, by the type of their jobs."""
        self.model.attach(engine)
        return {Inputs: self}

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
            results = self.model.run([row for _, _, row in batch])
        except Exception as error:
            for key, _, _ in batch:
                listeners.tell(key, error)
                self.jobs.pop(key, None)
            return
        for (key, index, _), result in zip(batch, results, strict=True):
            listeners.tell(key, (index, result) if np.isfinite(result).all() else FloatingPointError(NOT_FINITE))

    def _take(self) -> list[tuple[int, int, Row]]:
        """Take a row from each job in turn, so that a large job holds up no other."""
        taken: list[tuple[int, int, Row]] = []
        longest = 0
        while self.jobs:
            key, rows = next(iter(self.jobs.items()))
            longest = max(longest, len(rows[0][1]))
            if taken and (len(taken) + 1) * longest > self.model.max_batch_tokens:
                break
            taken.append((key, *rows.popleft()))
            del self.jobs[key]
            if rows:
                self.jobs[key] = rows
        return taken


def open_encoder(checkpoint: Checkpoint) -> Encoding | None:
    """Return the service of the checkpoint's encoder, or None for a model that has none."""
    model = models.open_encoder(checkpoint)
    return None if model is None else Encoding(model)
