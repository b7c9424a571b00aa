"""Packs a padded batch and its mask into a table of tokens with key ranges, so that padding costs nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import torch

from ..cache.recurrent import RecurrentState, StateLinks
from ..runtime.abi import TOKEN, Table
from .adapters import RowAdapters
from .attention_schedule import sequence_starts
from .step import DenseMask, Integers

_MAX_KEPT_TOKENS = 64
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)


@dataclass(frozen=True)
class Inputs:
    """What a forward was given: `length` tokens in each of `rows`, after `past` cached ones."""

    rows: int
    length: int
    ids: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    """`[rows, past + length]` with 0 at padding, or 4-D."""
    positions: torch.Tensor | None = None
    types: torch.Tensor | None = None
    past: int = 0
    causal: bool = True
    restarts: bool = False
    """A break in the positions begins another sequence."""
    keep_padding: bool = False
    probabilities: list[torch.Tensor] | None = None
    """Asks for the attention weights, which only a dense step has."""
    local_mask: torch.Tensor | None = None
    """Beside a 4-D `mask`, another for the layers that have a window."""


@dataclass(frozen=True)
class Batch:
    rows: int
    length: int
    past: int
    causal: bool
    table: Table
    dense: DenseMask | None
    key_mask: np.ndarray | None = None
    """Boolean `[rows, past + length]`, false at padding. None if no 2-D mask marks any."""
    adapters: RowAdapters = ()

    @property
    def skips_padding(self) -> bool:
        return len(self.table) < self.rows * self.length

    def flat_indices(self, table: Table) -> torch.Tensor:
        """Return where some of its tokens stand in the flattened `[rows * length]` batch."""
        return torch.from_numpy(table["row"] * self.length + table["slot"] - self.past)

    def scatter(self, table: Table, values: torch.Tensor, output: torch.Tensor) -> None:
        """Copy these tokens' rows from the start of `values` into `[rows, length, width]`. Both are contiguous."""
        count = len(table)
        if count == self.rows * self.length:
            output.copy_(values.as_strided(output.shape, output.stride()))
        elif self.skips_padding:
            places = self.flat_indices(table).to(output.device)
            output.flatten(0, 1).index_copy_(0, places, values[:count].to(output.dtype))
        else:
            output.flatten(0, 1).narrow(0, int(self.flat_indices(table[:1])), count).copy_(values[:count])

    def skipped(self) -> tuple[Integers, Integers]:
        """Return the cache rows and the slots of the padding that is left out."""
        left_out = np.ones((self.rows, self.length), bool)
        left_out[self.table["row"], self.table["slot"] - self.past] = False
        rows, columns = left_out.nonzero()
        return rows, columns + self.past

    def chunks(self, size: int, whole_sequences: bool) -> Iterator[Table]:
        """Yield runs of at most `size` tokens. With `whole_sequences`, a longer sequence makes a run by itself."""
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


def link_states(
    batch: Batch, table: Table, states: list[RecurrentState | None], new_state: Callable[[], RecurrentState], keep: bool
) -> StateLinks:
    """Link a chunk of the batch for recurrent ops, and replace each of its rows' `states` with the one it will write.

    Unless the caller will `keep` them, only the last row gets a new state, since only it can go on in the next chunk.
    """
    links, rows = StateLinks(len(table)), table["row"]
    starts = [0, *(np.flatnonzero(np.diff(rows)) + 1).tolist()]
    for start, stop in pairwise([*starts, len(table)]):
        row = int(rows[start])
        outputs = {stop - start: new_state()} if keep or stop == len(table) else {}
        links.add_sequence(range(start, stop), states[row], outputs)
        states[row] = outputs.get(stop - start)
    if batch.key_mask is not None and batch.length > 1:  # transformers does not mask a pass of single tokens.
        links.table["is_padding"] = ~batch.key_mask[rows, table["slot"]]
    return links


def in_one_row(table: Table, *more: Table) -> Table:
    """Move whole sequences end to end into one cache row, which is all that a pass needs if it keeps no cache."""
    if not more and (not len(table) or (table["row"][-1] == 0 and table["slot"][-1] == len(table) - 1)):
        return table
    moved = np.concatenate([table, *more], dtype=TOKEN)
    shift = np.arange(len(moved)) - moved["slot"]
    for name in "slot", "first", "last":
        moved[name] += shift
    moved["row"] = 0
    return moved


def pack_batch(inputs: Inputs, device: torch.device) -> Batch:
    rows, length, past, mask = inputs.rows, inputs.length, inputs.past, inputs.mask
    table = _tokens(inputs)
    keys = None
    ranges_suffice = inputs.probabilities is None
    if mask is not None and not isinstance(mask, torch.Tensor):
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    if mask is not None and mask.dim() == 4:
        ranges_suffice = False
    elif mask is not None:
        values = _mask_values(mask, rows, past, length)
        if not ranges_suffice or values.tobytes() != _one(values.dtype) * values.size:
            keys = _key_mask(values, rows)
    if keys is not None and keys.all() and ranges_suffice:
        keys = None
    if keys is not None:
        first, last = keys.argmax(1), keys.shape[1] - keys[:, ::-1].argmax(1)
        count = keys.sum(1)
        ranges_suffice &= bool(((count == last - first) | (count == 0)).all())
        table["first"], table["last"] = first[:, None], (first + count)[:, None]
    if mask is None and inputs.restarts and inputs.positions is not None:
        _split_sequences(table)
    if inputs.causal:
        np.minimum(table["last"], table["slot"] + 1, out=table["last"])

    dense = None if ranges_suffice else _dense_mask(inputs, table, keys, device)
    if dense is not None and inputs.local_mask is not None:
        local = _dense_mask(replace(inputs, mask=inputs.local_mask), table, keys, device)
        dense = replace(dense, local_bias=local.bias)
    if dense is not None or keys is None or inputs.keep_padding:
        return Batch(rows, length, past, inputs.causal, table.reshape(-1), dense, keys)
    return Batch(rows, length, past, inputs.causal, table[keys[:, past:]], None, keys)


def _tokens(inputs: Inputs) -> Table:
    """Return a `[rows, length]` table in which every token sees every key."""
    shape = inputs.rows, inputs.length
    if inputs.past == 0 and inputs.rows * inputs.length <= _MAX_KEPT_TOKENS:
        table = np.ndarray(shape, TOKEN, bytearray(_kept_blank_table(*shape)))
    else:
        table = _blank_table(*shape, inputs.past)
    if inputs.ids is not None:
        table["id"] = integers_like("input_ids", inputs.ids, shape)
    if inputs.types is not None:
        table["type"] = integers_like("token_type_ids", inputs.types, shape)
    if inputs.positions is not None:
        table["position"] = integers_like("position_ids", inputs.positions, shape)
    return table


def _blank_table(rows: int, length: int, past: int) -> Table:
    table = np.zeros((rows, length), TOKEN)
    table["id"], table["row"], table["last"] = -1, np.arange(rows)[:, None], past + length
    table["position"] = table["slot"] = np.arange(past, past + length)
    return table


@cache
def _kept_blank_table(rows: int, length: int) -> bytes:
    """Filling a table takes a noticeable part of a short forward, so small ones are copied instead."""
    return _blank_table(rows, length, 0).tobytes()


def integers(name: str, values: torch.Tensor) -> Integers:
    if not isinstance(values, torch.Tensor) or values.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be a tensor of integers, not {getattr(values, 'dtype', type(values).__name__)}")
    return values.numpy(force=True)


def integers_like(name: str, values: torch.Tensor, shape: tuple[int, int]) -> Integers:
    found = integers(name, values)
    if found.shape not in (shape, (1, shape[1]), shape[1:]):
        raise ValueError(f"{name} has shape {list(values.shape)}, but the input is {list(shape)}")
    return found


def _mask_values(mask: torch.Tensor, rows: int, past: int, length: int) -> np.ndarray:
    if mask.shape not in ((rows, past + length), (1, past + length)):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but {past} cached and {length} new tokens "
            f"in a batch of {rows} need {[rows, past + length]}"
        )
    return (mask.float() if mask.is_floating_point() else mask).numpy(force=True)


@cache
def _one(dtype: np.dtype) -> bytes:
    """Return the bytes of a 1. Comparing bytes is quicker than any reduction of a short mask."""
    return np.ones(1, dtype).tobytes()


def _key_mask(values: np.ndarray, rows: int) -> np.ndarray:
    if not values.min() >= 0:
        raise ValueError("A 2-D attention_mask has 1 at tokens and 0 at padding; an additive mask must be 4-D")
    return values != 0 if len(values) == rows else np.repeat(values != 0, rows, 0)


def _split_sequences(table: Table) -> None:
    slots, end = table["slot"], table["last"]
    starts = np.diff(table["position"], axis=1) != 1
    table["first"][:, 1:] = np.maximum.accumulate(np.where(starts, slots[:, 1:], 0), axis=1)
    table["last"][:, :-1] = np.minimum.accumulate(np.where(starts, slots[:, 1:], end[:, 1:])[:, ::-1], axis=1)[:, ::-1]


def _dense_mask(inputs: Inputs, table: Table, keys: np.ndarray | None, device: torch.device) -> DenseMask:
    rows, length, mask, probabilities = inputs.rows, inputs.length, inputs.mask, inputs.probabilities
    slots = np.arange(inputs.past + length)
    key_positions = torch.tensor(slots[None] if keys is None else keys.cumsum(1) - 1, device=device)
    if mask is not None and keys is None:
        if mask.shape[0] not in (1, rows) or mask.shape[2] not in (1, length) or mask.shape[3] != len(slots):
            raise ValueError(f"attention_mask has shape {list(mask.shape)}, not {[rows, 1, length, len(slots)]}")
        if mask.is_floating_point():
            return DenseMask(mask.to(device), False, False, key_positions, probabilities)
        return DenseMask(_additive(mask.to(device) != 0), False, False, key_positions, probabilities)
    seen = (slots >= table["first"][..., None]) & (slots < table["last"][..., None]) if keys is None else keys[:, None]
    bias = _additive(torch.tensor(seen[:, None], device=device))
    return DenseMask(bias, inputs.causal, True, key_positions, probabilities)


def _additive(seen: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(seen, dtype=torch.float32).masked_fill_(~seen, -torch.inf)
