"""Token-by-token decoding, with the whole step, head and sampler included, in one replay."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
import torch

from ..ops.plan.sample import Sampling
from ..runtime.batch import Batch
from ..runtime.kv_cache import KVCache
from ..runtime.step import Integers, extremes
from .bucket import Bucket
from .runner import Runner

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
        self._shapes = self._model.cache_shapes if cache else self._model.unseen_cache_shapes
        self._length = prompts.past + prompts.length
        ahead = min(max(new_tokens, 0), runner.config.max_out_tokens)
        self._view = runner.reserve(prompts, self._cache, self._length + ahead, self._shapes)
        last = self._length - 1
        self._table = prompts.table[prompts.table["slot"] == last]
        ends: list[torch.Tensor] = []
        runner.run(prompts, self._view, lambda table, x: ends.append(x[table["slot"] == last]), prefill=True)
        self._prefilled: torch.Tensor | None = torch.cat(ends)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *details: Any) -> None:
        self._cache.commit(self._view, self._length if error is None else self._prompts.past)

    @property
    def rows(self) -> Integers:
        """The rows that are still being continued."""
        return self._table["row"]

    def keep(self, chosen: np.ndarray) -> None:
        """Continues only those of `rows` where `chosen` is true."""
        self._table = self._table[chosen]

    def feed(self, tokens: Integers) -> None:
        """Names the token that each of `rows` goes on with."""
        self._table["id"] = tokens
        self._prefilled = None

    def next(self, sampling: Sampling) -> Integers:
        """A token for each of `rows`, the same on every rank; -1 where the logits are not finite."""

        def pick(bucket: Bucket) -> Integers:
            bucket.prepare_draw(sampling)
            (bucket.decode if self._prefilled is None else bucket.pick)()
            return self._runner.picks(bucket)

        parts = self._step(pick)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def logits(self) -> torch.Tensor:
        """A new fp32 `[len(rows), vocabulary]`."""

        def hidden(bucket: Bucket) -> torch.Tensor:
            if self._prefilled is None:
                bucket.body()
            return bucket.outputs[: bucket.arena.step.count].clone()

        return self._runner.logits(torch.cat(self._step(hidden)))

    def _step(self, run: Callable[[Bucket], _T]) -> list[_T]:
        """Loads the rows a chunk at a time, so that the working memory does not grow with the batch."""
        if self._prefilled is None:
            self._advance()
        length, chunk, results = extremes(self._table["position"])[1] + 1, self._runner.chunk, []
        for start in range(0, len(self._table), chunk):
            table = self._table[start : start + chunk]
            with self._runner.bucket(len(table)) as bucket:
                self._model.load(bucket.arena, table, self._view, length)
                if self._prefilled is not None:
                    bucket.arena.hidden[: len(table)] = self._prefilled[start : start + chunk]
                    bucket.finish()
                results.append(run(bucket))
        return results

    def _advance(self) -> None:
        for name in "position", "slot", "last":
            self._table[name] += 1
        self._model.check_ids(self._table["id"])
        self._model.check_tables(self._table)
        if self._length == self._view.slots:
            self._cache.commit(self._view, self._length)
            self._view = self._runner.grow(self._cache, self._prompts.rows, self._length + 1, self._shapes)
        self._length += 1
