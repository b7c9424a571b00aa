"""Turns an encoder's output into the keys and values that its decoder's cross-attention reads."""

import numpy as np
import torch

from ..batching.encoder_keys import Encoded
from ..batching.step import Integers
from ..cache.dense import KVCache
from ..cache.paged import Page, PagedView, PageLayout, pages_for
from ..cache.view import CacheView, DenseView
from ..runtime.abi import TOKEN
from ..system import budget
from .runner import Runner


def in_cache(runner: Runner, states: torch.Tensor, cache: KVCache) -> DenseView:
    """For a forward: those of `[rows, length, width]` states, padding too. If `cache` is empty they are written to its
    buffers, for the caller to commit."""
    rows, length = states.shape[:2]
    view = runner.grow(cache, rows, length)
    if not cache.length:
        _write(runner, states.flatten(0, 1), np.full(rows, length), view)
    return view


def in_pages(runner: Runner, states: torch.Tensor, real: torch.Tensor, layout: PageLayout) -> list[Encoded]:
    """For the scheduler: those of each row, where the boolean `[rows, length]` is true."""
    lengths = real.sum(1).tolist()
    budget.require(sum(map(pages_for, lengths)) * layout.nbytes, runner.device, "The encoder's keys and values")
    pages = [tuple(Page(layout) for _ in range(pages_for(length))) for length in lengths]
    _write(runner, states[real.to(states.device)], np.array(lengths), PagedView(layout, pages))
    encoded = [Encoded(layout, *each) for each in zip(pages, lengths, strict=True)]
    runner.synchronize()  # Another caller's stream may run the steps.
    return encoded


def _write(runner: Runner, states: torch.Tensor, lengths: Integers, view: CacheView) -> None:
    """`states` has the tokens of one row after those of another."""
    table = np.zeros(len(states), TOKEN)
    table["row"] = np.repeat(np.arange(len(lengths)), lengths)
    table["slot"] = np.arange(len(states)) - (lengths.cumsum() - lengths)[table["row"]]
    for start in range(0, len(table), runner.chunk):
        part = table[start : start + runner.chunk]
        with runner.bucket(len(part)) as bucket:
            runner.model.load(bucket.arena, part, view, 0)
            bucket.arena.hidden[: len(part)] = states[start : start + len(part)]
            bucket.write_encoder_keys()
