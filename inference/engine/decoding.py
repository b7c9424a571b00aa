"""Token-by-token decoding, with the whole step, head and sampler included, in one replay."""

import numpy as np
import torch

from ..ops.sample import Sampling
from ..runtime.batch import Batch
from ..runtime.kv_cache import KVCache
from ..runtime.step import ID, LAST, POSITION, ROW, SLOT, Table
from .runner import Runner


class Decoding:
    """Continues a batch whose rows each end in a real token. Finished rows can be dropped, and then cost nothing."""

    def __init__(self, runner: Runner, prompts: Batch, new_tokens: int) -> None:
        self._runner, self._model, self._rows = runner, runner.model, prompts.rows
        self._model.check_tables(prompts.table)
        self._cache = KVCache.empty(len(self._model.blocks))
        self._length = prompts.length
        self._reserve(prompts.length + min(max(new_tokens, 0), self._model.config.max_out_tokens))
        self._table = prompts.table[prompts.table[:, SLOT] == prompts.length - 1]
        ends: list[torch.Tensor] = []
        runner.run(prompts, self._view, lambda table, x: ends.append(x[table[:, SLOT] == prompts.length - 1]))
        self._prefilled: torch.Tensor | None = torch.cat(ends)

    @property
    def rows(self) -> Table:
        """The rows that are still being continued."""
        return self._table[:, ROW]

    def keep(self, chosen: np.ndarray) -> None:
        """Continues only those of `rows` where `chosen` is true."""
        self._table = self._table[chosen]

    def next(self, sampling: Sampling) -> Table:
        """The next token of each of `rows`."""
        table = self._table
        if self._prefilled is None:
            self._advance()
        with self._runner.program(len(table)) as program:
            self._model.load(program.arena, table, self._view, int(table[:, POSITION].max()) + 1)
            program.prepare_draw(sampling)
            if self._prefilled is None:
                program.decode()
            else:
                program.arena.outer[: len(table)] = self._prefilled
                self._prefilled = None
                program.pick()
            picks = program.picks[: len(table)]
            self._model.storage.ranks.broadcast(picks)
            table[:, ID] = picks.numpy(force=True)
        if table[:, ID].min() < 0:
            raise FloatingPointError("The logits are not finite: check the weights, or use bf16 or fp32 for fp16")
        return table[:, ID].copy()

    def _advance(self) -> None:
        self._table[:, [POSITION, SLOT, LAST]] += 1
        self._model.check_ids(self._table[:, ID])
        self._model.check_tables(self._table)
        if self._length == self._view.layers[0][0].shape[2]:
            self._cache.commit(self._length)
            self._reserve(self._length + 1)
        self._length += 1

    def _reserve(self, slots: int) -> None:
        self._view = self._cache.reserve(self._model.cache_shape, self._rows, slots)
