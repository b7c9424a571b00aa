"""Turns an encoder's output into the keys and values that its decoder's cross-attention reads."""

import numpy as np
import torch

from ..batching.adapters import RowAdapters
from ..batching.encoder_keys import EncodedInput
from ..batching.step import Integers
from ..cache.dense import KVCache
from ..cache.layout import CacheLayout
from ..cache.paged import PagedView, pages_for
from ..cache.view import CacheView, DenseView
from ..runtime.abi import TOKEN
from ..system import budget
from .runner import Runner


def write_dense(runner: Runner, states: torch.Tensor, cache: KVCache, adapters: RowAdapters) -> DenseView:
    """Return the keys and values of `[rows, length, width]` states, padding included, for a forward.

    If `cache` is empty they are written to its buffers, for the caller to commit."""
    rows, length = states.shape[:2]
    view = runner.grow(cache, rows, length, runner.model.cache_layout.encoder_shapes)
    if not cache.length:
        _write(runner, states.flatten(0, 1), np.full(rows, length), view, adapters)
    return view


def write_paged(
    runner: Runner, states: torch.Tensor, mask: torch.Tensor, layout: CacheLayout, adapters: RowAdapters = ()
) -> list[EncodedInput]:
    """Return each row's keys and values where the boolean `[rows, length]` mask is true, for the scheduler."""
    lengths, paged = mask.sum(1).tolist(), layout.paged_encoder
    budget.require(sum(map(pages_for, lengths)) * paged.page_bytes, runner.device, "The encoder's keys and values")
    tables = [paged.allocate(length) for length in lengths]
    _write(runner, states[mask.to(states.device)], np.array(lengths), PagedView(paged, tables), adapters)
    inputs = [EncodedInput(paged, row, length) for row, length in zip(tables, lengths, strict=True)]
    runner.synchronize()  # Another caller's stream may run the steps.
    return inputs


def _write(runner: Runner, states: torch.Tensor, lengths: Integers, view: CacheView, adapters: RowAdapters) -> None:
    """`states` has the tokens of one row after those of another."""
    table = np.zeros(len(states), TOKEN)
    table["row"] = np.repeat(np.arange(len(lengths)), lengths)
    table["slot"] = np.arange(len(states)) - (lengths.cumsum() - lengths)[table["row"]]
    for start in range(0, len(table), runner.chunk_size):
        part = table[start : start + runner.chunk_size]
        with runner.bucket(len(part)) as bucket:
            bucket.write_encoder_keys(states[start : start + len(part)], part, view, adapters)
