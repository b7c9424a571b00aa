"""Turns a padded batch and its mask into packed tokens with key ranges, so that padding costs nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from .step import COLUMNS, FIRST, ID, LAST, POSITION, ROW, SLOT, TYPE, DenseMask, Table

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)


@dataclass(frozen=True)
class Batch:
    rows: int
    length: int
    past: int
    causal: bool
    table: Table
    dense: DenseMask | None

    @property
    def skips_padding(self) -> bool:
        return len(self.table) < self.rows * self.length

    def places(self, table: Table) -> torch.Tensor:
        """Where some of its tokens stand in the flattened `[rows * length]` batch."""
        return torch.from_numpy(table[:, ROW] * self.length + table[:, SLOT] - self.past)

    def skipped(self) -> tuple[Table, Table]:
        """The cache row and the slot of each piece of padding that is left out."""
        left_out = np.ones((self.rows, self.length), bool)
        left_out[self.table[:, ROW], self.table[:, SLOT] - self.past] = False
        rows, columns = left_out.nonzero()
        return rows, columns + self.past

    def chunks(self, size: int, whole_sequences: bool) -> Iterator[Table]:
        """Runs of at most `size` tokens. With `whole_sequences`, a longer sequence makes a run by itself."""
        total = len(self.table)
        if self.dense is not None:
            size = max(total, 1)
        if not whole_sequences or total <= size:
            yield from (self.table[start : start + size] for start in range(0, total, size))
            return
        start = stop = 0
        for end in (*sequence_starts(self.table)[1:], total):
            if end - start > size and stop > start:
                yield self.table[start:stop]
                start = stop
            stop = end
        yield self.table[start:]


def sequence_starts(table: Table) -> list[int]:
    """The first token of each run that shares a cache row and a first key."""
    return [0, *(np.flatnonzero(np.diff(table[:, [ROW, FIRST]], axis=0).any(1)) + 1).tolist()]


def in_one_row(table: Table) -> Table:
    """Whole sequences, moved end to end into one cache row: all the cache that a pass needs if it keeps none."""
    if not len(table) or (table[-1, ROW] == 0 and table[-1, SLOT] == len(table) - 1):
        return table
    moved = table.copy()
    moved[:, [SLOT, FIRST, LAST]] += (np.arange(len(table)) - table[:, SLOT])[:, None]
    moved[:, ROW] = 0
    return moved


def pack(
    shape: tuple[int, int],
    device: torch.device,
    *,
    ids: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    types: torch.Tensor | None = None,
    past: int = 0,
    causal: bool = True,
    restarts: bool = False,
    keep_padding: bool = False,
    probabilities: list[torch.Tensor] | None = None,
) -> Batch:
    """`mask` is `[rows, past + length]` with 0 at padding, or 4-D. `restarts` reads a break in the positions as the
    start of another sequence. `probabilities` asks for the attention weights, which only a dense step has."""
    rows, length = shape
    table = np.zeros((rows, length, COLUMNS), np.int64)
    slots = np.arange(past, past + length)
    table[..., ID] = -1 if ids is None else integers_like("input_ids", ids, shape)
    if types is not None:
        table[..., TYPE] = integers_like("token_type_ids", types, shape)
    table[..., POSITION] = slots if positions is None else integers_like("position_ids", positions, shape)
    table[..., ROW] = np.arange(rows)[:, None]
    table[..., SLOT] = slots
    table[..., LAST] = past + length

    keys = None
    ranges_suffice = probabilities is None
    if mask is not None and not isinstance(mask, torch.Tensor):
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    if mask is not None and mask.dim() == 4:
        ranges_suffice = False
    elif mask is not None:
        keys = _key_mask(mask, rows, past, length)
    if keys is not None and keys.all() and ranges_suffice:
        keys = None
    if keys is not None:
        first, last = keys.argmax(1), keys.shape[1] - keys[:, ::-1].argmax(1)
        count = keys.sum(1)
        ranges_suffice &= bool(((count == last - first) | (count == 0)).all())
        table[..., FIRST], table[..., LAST] = first[:, None], (first + count)[:, None]
    if mask is None and restarts and positions is not None:
        _split_sequences(table)
    if causal:
        np.minimum(table[..., LAST], slots + 1, out=table[..., LAST])

    if not ranges_suffice:
        dense = _dense_mask(table, mask, keys, past, causal, device, probabilities)
        return Batch(rows, length, past, causal, table.reshape(-1, COLUMNS), dense)
    if keys is None or keep_padding:
        return Batch(rows, length, past, causal, table.reshape(-1, COLUMNS), None)
    return Batch(rows, length, past, causal, table[keys[:, past:]], None)


def integers(name: str, values: torch.Tensor) -> Table:
    if not isinstance(values, torch.Tensor) or values.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be a tensor of integers, not {getattr(values, 'dtype', type(values).__name__)}")
    return values.numpy(force=True)


def integers_like(name: str, values: torch.Tensor, shape: tuple[int, int]) -> Table:
    found = integers(name, values)
    if found.shape not in (shape, (1, shape[1]), shape[1:]):
        raise ValueError(f"{name} has shape {list(values.shape)}, but the input is {list(shape)}")
    return found


def _key_mask(mask: torch.Tensor, rows: int, past: int, length: int) -> np.ndarray:
    if tuple(mask.shape) not in ((rows, past + length), (1, past + length)):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but {past} cached and {length} new tokens "
            f"in a batch of {rows} need {[rows, past + length]}"
        )
    values = (mask.float() if mask.is_floating_point() else mask).numpy(force=True)
    if not values.min() >= 0:
        raise ValueError("A 2-D attention_mask has 1 at tokens and 0 at padding; an additive mask must be 4-D")
    return values != 0 if len(values) == rows else np.repeat(values != 0, rows, 0)


def _split_sequences(table: Table) -> None:
    slots, end = table[..., SLOT], table[..., LAST]
    starts = np.diff(table[..., POSITION], axis=1) != 1
    table[:, 1:, FIRST] = np.maximum.accumulate(np.where(starts, slots[:, 1:], 0), axis=1)
    table[:, :-1, LAST] = np.minimum.accumulate(np.where(starts, slots[:, 1:], end[:, 1:])[:, ::-1], axis=1)[:, ::-1]


def _dense_mask(
    table: Table,
    mask: torch.Tensor | None,
    keys: np.ndarray | None,
    past: int,
    causal: bool,
    device: torch.device,
    probabilities: list[torch.Tensor] | None,
) -> DenseMask:
    rows, length = table.shape[:2]
    slots = np.arange(past + length)
    key_positions = torch.tensor(slots[None] if keys is None else keys.cumsum(1) - 1, device=device)
    if mask is not None and keys is None:
        if mask.shape[0] not in (1, rows) or mask.shape[2] not in (1, length) or mask.shape[3] != len(slots):
            raise ValueError(f"attention_mask has shape {list(mask.shape)}, not {[rows, 1, length, len(slots)]}")
        if mask.is_floating_point():
            return DenseMask(mask.to(device), False, False, key_positions, probabilities)
        return DenseMask(_additive(mask.to(device) != 0), False, False, key_positions, probabilities)
    seen = (slots >= table[..., FIRST, None]) & (slots < table[..., LAST, None]) if keys is None else keys[:, None]
    return DenseMask(_additive(torch.tensor(seen[:, None], device=device)), causal, True, key_positions, probabilities)


def _additive(seen: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(seen, dtype=torch.float32).masked_fill_(~seen, -torch.inf)
