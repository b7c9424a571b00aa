"""Tokenized inputs, and the padded batches that they run in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

MAX_BATCH_TOKENS = 2048  # With padding. Enough to be compute-bound, and few enough to keep nobody waiting.


@dataclass(frozen=True)
class Row:
    """The features of one input."""

    per_token: dict[str, list[int]]
    settings: tuple[tuple[str, Any], ...] = ()
    """Features that hold for a whole batch, such as the prompt's length. Only rows that agree on them share one."""
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.per_token["input_ids"])


def collate(rows: Sequence[Row], pad_token_id: int, device: torch.device) -> dict[str, Any]:
    """Return the features of a right-padded batch."""
    features, shape = dict(rows[0].settings), (len(rows), max(map(len, rows)))
    for name in dict.fromkeys(name for row in rows for name in row.per_token):
        padded = np.full(shape, pad_token_id if name == "input_ids" else 0, np.int64)
        for at, row in enumerate(rows):
            padded[at, : len(row)] = row.per_token.get(name, 0)
        features[name] = torch.from_numpy(padded).to(device)
    return features


def by_length(rows: Sequence[Row], max_tokens: int) -> Iterator[list[int]]:
    """Yield the indices of batches whose rows have similar lengths. Each has one row, or at most `max_tokens`."""
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if batch and (len(batch) + 1) * len(rows[index]) > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
