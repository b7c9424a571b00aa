"""One step of a scheduler: any mix of decoded tokens, drafts and pieces of prompts."""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from ..batching.encoder_keys import keys_of
from ..cache.paged import PagedView
from ..ops.plan.sample import Sampling
from ..runtime.abi import TOKEN, Table
from ..runtime.transfer import Download
from .runner import Runner
from .sequence import NOT_FINITE, Sequence

_UNUSED = Sampling().record()


class Work:
    """Running it changes no sequence, so it can be given up at any point before `commit`."""

    def __init__(self, after: "Work | None" = None) -> None:
        """It may go on from the picks of a step of single tokens, before the host has seen them."""
        self._after = after
        self._download: Download | None = None
        self.decoded: list[tuple[Sequence, list[int]]] = [(each, []) for each, _ in after.decoded] if after else []
        """Each runs its last token and a draft, and gets a pick or logits after every one."""
        self.prompts: list[tuple[Sequence, int]] = []
        """Each runs its uncached tokens up to this length, only for their keys and values."""
        self._picks: list[int] = []
        self._logits: list[torch.Tensor] = []

    @property
    def sequences(self) -> list[Sequence]:
        return list(dict.fromkeys([each for each, _ in self.decoded + self.prompts]))

    def prepare(self, last_view: PagedView | None) -> PagedView:
        """Reads all that `run` needs from the sequences, which other threads may then end."""
        rows = {sequence: row for row, sequence in enumerate(self.sequences)}
        tokens: list[tuple[int, ...]] = []
        self._records, self._greedy, self._wants_logits = [], True, False
        unread = self._after is not None
        for sequence, draft in self.decoded:
            rules, start, row = sequence.rules, len(sequence.tokens) - 1 + unread, rows[sequence]
            sequence.make_room(start + 1 + len(draft))
            for slot, token in enumerate([sequence.tokens[-1], *draft], start):
                tokens.append((token, 0, sequence.first_position + slot, row, slot, 0, slot + 1))
                self._records.append(_UNUSED if rules.from_logits else sequence.record(slot - start + unread))
            self._wants_logits |= rules.from_logits
            self._greedy &= not (rules.from_logits or rules.sampling.temperature or sequence.made < rules.banned_for)
        self._table = np.array(tokens, TOKEN)
        if self.prompts:
            for sequence, stop in self.prompts:
                sequence.make_room(stop)
            pieces = [_prompt_tokens(sequence, rows[sequence], stop) for sequence, stop in self.prompts]
            self._table = np.concatenate([self._table, *pieces], dtype=TOKEN)
        first, pages = next(iter(rows)), [sequence.pages for sequence in rows]
        self._long_rope = first.long_rope
        encoded = [each.encoded for each in rows if each.encoded is not None]
        self._encoder = (keys_of(encoded), self._table) if encoded else None
        self._view = last_view if last_view and last_view.rows == pages else PagedView(first.request.layout, pages)
        return self._view

    def run(self, runner: Runner, between_blocks: Callable[[], None] | None = None) -> None:
        with runner.bucket(len(self._table)) as bucket:
            start = time.perf_counter()
            decoded, head, length = len(self._records), runner.head, sys.maxsize if self._long_rope else 0
            runner.model.load(bucket.arena, self._table, self._view, length, decoded=decoded, encoder=self._encoder)
            if self._after is not None:
                assert self._after._download is not None
                self._ids, self._after = self._after._download.on_device, None  # Kept until the GPU has read them.
                bucket.arena.step.column("id").copy_(self._ids)
            if decoded:
                head.load(self._records)
                runner.decode_steps += 1
            if not self.prompts:
                bucket.decode(head, self._greedy)
            else:
                bucket.prefill(between_blocks)
                if not decoded:
                    return runner.synchronize()  # As reading picks does: the pages may next be used on another stream.
                for step in bucket.arena.steps:
                    step.narrow(decoded)
                bucket.finish(head, self._greedy)
            if self._wants_logits:
                self._logits = list(head.logits[:decoded].clone())
            if runner.queues_steps:
                self._download = head.download()
                return
            self._picks = head.picks()
            if not self.prompts:
                runner.step_costs.record(decoded, time.perf_counter() - start)

    def wait(self) -> None:
        """Until the step has ended, where `run` only queues it."""
        if self._download is not None:
            self._picks = self._download.wait()

    def commit(self) -> None:
        for sequence, stop in self.prompts:
            if not sequence.done:
                sequence.cached = stop
        stop = 0
        for sequence, draft in self.decoded:
            start, stop = stop, stop + 1 + len(draft)
            if sequence.done or sequence.request.error is not None:
                continue
            sequence.draft = draft
            if sequence.rules.from_logits:
                sequence.logits = self._logits[start:stop]
                continue
            for pick in self._picks[start:stop]:
                if pick < 0:
                    sequence.request.error = FloatingPointError(NOT_FINITE)
                if pick < 0 or not sequence.append(pick):
                    break


def _prompt_tokens(sequence: Sequence, row: int, stop: int) -> Table:
    table, slots = np.zeros(stop - sequence.cached, TOKEN), np.arange(sequence.cached, stop)
    table["id"], table["position"] = sequence.tokens[sequence.cached : stop], slots + sequence.first_position
    table["row"], table["slot"], table["last"] = row, slots, slots + 1
    return table
