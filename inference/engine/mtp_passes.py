"""Runs a multi-token prediction head for all the sequences of a step: one pass for each token that it guesses."""

import numpy as np
import torch

from ..cache.paged import PagedView
from ..layers.mtp import MtpHead
from ..runtime.abi import TOKEN
from .request import Sequence
from .runner import Runner
from .sampler import sample_settings

_Row = tuple[tuple[int, ...], torch.Tensor]
"""A record of the token table, and the hidden state from which that token was chosen."""


def guess_tokens(runner: Runner, sequences: list[Sequence], depth: int) -> int:
    """Leave `depth` tokens in each sequence's `MtpCache.guess`. Return the number of rows in the first pass.

    `runner` is the head's. That pass reads all the hidden states that are waiting. Each later one reads the head's own
    last state and guess."""
    layout = runner.model.internal_cache_layout.paged
    tables, last_rows, earlier_rows = [], [], []
    for cache_row, sequence in enumerate(sequences):
        cache = sequence.cache.mtp
        unread = cache.take_unread()
        tables.append(cache.allocate(layout.groups[0], len(unread) + depth - 1))
        *earlier, last = (
            (_token_record(sequence.tokens[index + 1], index + 1, cache_row, slot), hidden)
            for slot, (index, hidden) in enumerate(unread, cache.length)
        )
        earlier_rows += earlier
        last_rows.append(last)
        cache.length += len(unread)
        cache.guess, cache.guess_start = [], len(sequence.tokens)

    view, rows = PagedView(layout, tables), last_rows + earlier_rows
    for ahead in range(depth):
        outputs, rows = _run_pass(runner, sequences, rows, view), []
        for cache_row, (sequence, (token_id, hidden)) in enumerate(zip(sequences, outputs, strict=True)):
            cache = sequence.cache.mtp
            cache.guess.append(token_id)
            rows.append((_token_record(token_id, cache.guess_start + ahead, cache_row, cache.length + ahead), hidden))
    return len(last_rows) + len(earlier_rows)


def _token_record(token_id: int, position: int, cache_row: int, slot: int) -> tuple[int, ...]:
    """Positions count from the sequence's start, since attention only depends on their differences."""
    return max(token_id, 0), 0, position, cache_row, slot, 0, slot + 1


def _run_pass(
    runner: Runner, sequences: list[Sequence], rows: list[_Row], view: PagedView
) -> list[tuple[int, torch.Tensor]]:
    """Return each sequence's next guess and hidden state. Their rows come first; the others only fill the cache.

    A guess is drawn with the settings and the random number of the token that it stands for, so it is right as often as
    the head's distribution resembles the model's."""
    head, sampler, (records, hidden) = runner.model, runner.sampler, zip(*rows, strict=True)
    assert isinstance(head, MtpHead)
    settings = [sample_settings(seq, head.logits_size, seq.cache.mtp.guess, is_guess=True) for seq in sequences]
    with runner.bucket(len(rows)) as bucket:
        head.load(bucket.arena, np.array(list(records), TOKEN), view, sequences[0].next_position, decoded=len(rows))
        torch.stack(hidden, out=head.hidden_inputs(bucket.arena)[: len(rows)])
        sampler.load(settings, needs_logits=False)
        bucket.prefill()
        bucket.arena.step.narrow(len(sequences))
        bucket.finish(sampler)
        states = bucket.outputs[: len(sequences)].clone()
        return [(sample.token_id, state) for sample, state in zip(sampler.results(), states, strict=True)]
