"""Token-by-token decoding, with the whole step, head and sampler included, in one replay."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
import torch

from ..ops.plan.sample import Sampling
from ..runtime.batch import Batch
from ..runtime.kv_cache import KVCache
from ..runtime.step import ID, LAST, POSITION, ROW, SLOT, Table, extremes
from .bucket import Program
from .runner import Runner

_ADVANCE = np.bincount([POSITION, SLOT, LAST])
_T = TypeVar("_T")


class Decoding:
    """Continues a batch whose rows each end in a real token. Finished rows can be dropped, and then cost nothing.

    Each step is `next` or `logits`, then `feed`. The caller's cache gains the tokens that were run when the `with`
    block ends, unless an error ends it.
    """

    def __init__(self, runner: Runner, prompts: Batch, new_tokens: int, cache: KVCache | None = None) -> None:
        self._runner, self._model, self._prompts = runner, runner.model, prompts
        self._model.check_tables(prompts.table)
        self._cache = cache or KVCache.empty(len(self._model.blocks))
        self._length = prompts.past + prompts.length
        ahead = min(max(new_tokens, 0), self._model.config.max_out_tokens)
        self._view = runner.reserve(prompts, self._cache, self._length + ahead)
        last = self._length - 1
        self._table = prompts.table[prompts.table[:, SLOT] == last]
        ends: list[torch.Tensor] = []
        runner.run(prompts, self._view, lambda table, x: ends.append(x[table[:, SLOT] == last]), fill=True)
        self._prefilled: torch.Tensor | None = torch.cat(ends)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *details: Any) -> None:
        self._cache.commit(self._view, self._length if error is None else self._prompts.past)

    @property
    def rows(self) -> Table:
        """The rows that are still being continued."""
        return self._table[:, ROW]

    def keep(self, chosen: np.ndarray) -> None:
        """Continues only those of `rows` where `chosen` is true."""
        self._table = self._table[chosen]

    def feed(self, tokens: Table) -> None:
        """Names the token that each of `rows` goes on with."""
        self._table[:, ID] = tokens
        self._prefilled = None

    def next(self, sampling: Sampling) -> Table:
        """A token for each of `rows`, the same on every rank; -1 where the logits are not finite."""

        def pick(program: Program) -> Table:
            program.prepare_draw(sampling)
            (program.decode if self._prefilled is None else program.pick)()
            return self._runner.picks(program)

        parts = self._step(pick)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def logits(self) -> torch.Tensor:
        """A new fp32 `[len(rows), vocabulary]`."""

        def hidden(program: Program) -> torch.Tensor:
            if self._prefilled is None:
                program.body()
            return program.arena.outer[: program.arena.step.count].clone()

        return self._runner.logits(torch.cat(self._step(hidden)), torch.float32)

    def _step(self, run: Callable[[Program], _T]) -> list[_T]:
        """Loads the rows a chunk at a time, so that the working memory does not grow with the batch."""
        if self._prefilled is None:
            self._advance()
        length, chunk, results = extremes(self._table[:, POSITION])[1] + 1, self._runner.chunk, []
        for start in range(0, len(self._table), chunk):
            table = self._table[start : start + chunk]
            with self._runner.program(len(table)) as program:
                self._model.load(program.arena, table, self._view, length)
                if self._prefilled is not None:
                    program.arena.hidden[: len(table)] = self._prefilled[start : start + chunk]
                    program.finish()
                results.append(run(program))
        return results

    def _advance(self) -> None:
        self._table += _ADVANCE
        self._model.check_ids(self._table[:, ID])
        self._model.check_tables(self._table)
        if self._length == self._view.slots:
            self._cache.commit(self._view, self._length)
            self._view = self._runner.grow(self._cache, self._prompts.rows, self._length + 1)
        self._length += 1
