"""LoRA adapters, and which one each token of a step has, held where kernels can read them. See params/lora.h."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..runtime.abi import LORA_MATRIX, LORA_ROW
from ..runtime.transfer import upload
from ..system import huge_pages

_CACHE_LINE = 64


@dataclass(frozen=True)
class LoraMatrix:
    """The update of one packed matrix. For the torch path `a` and `b` are plain matrices, and `starts` is None."""

    index: int
    """The matrix's number, which is the same in all adapters of a model."""
    a: Tensor
    b: Tensor
    starts: Tensor | None = None
    rank: int = 0
    window: int = 0


class Adapter:
    """One stack's part of an adapter, for this rank. It never changes, so a request can keep it after PEFT has deleted
    or overwritten the original."""

    def __init__(
        self, digest: str, matrices: Mapping[int, LoraMatrix], count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`matrices` are on the CPU, each under its weight's `matrix_key`. Every index is below `count`."""
        self.digest, self.dtype = digest, dtype
        """Equal digests mean equal results, on every rank."""
        parts = [part for matrix in matrices.values() for part in (matrix.a, matrix.starts, matrix.b)]
        copies = _in_one_block([part for part in parts if part is not None], device)
        self.matrices: dict[int, LoraMatrix] = {}
        table = np.zeros(count, LORA_MATRIX)
        for key, matrix in matrices.items():
            a, starts, b = next(copies), None if matrix.starts is None else next(copies), next(copies)
            self.matrices[key] = replace(matrix, a=a, b=b, starts=starts)
            if starts is not None:
                table[matrix.index] = a.data_ptr(), b.data_ptr(), starts.data_ptr(), matrix.rank, matrix.window
        self.table = torch.from_numpy(table.view(np.int64)).to(device)
        self.address = self.table.data_ptr()
        self.targets = frozenset(self.matrices)
        self.max_rank = max(matrix.rank for matrix in self.matrices.values())


def _in_one_block(tensors: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Copy the tensors end to end, each to the start of a cache line, so that small ones lie on huge pages too."""
    sizes = [tensor.nbytes + -tensor.nbytes % _CACHE_LINE for tensor in tensors]
    for tensor, part in zip(tensors, huge_pages.empty((sum(sizes),), torch.uint8, device).split(sizes), strict=True):
        yield part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


RowAdapters = Sequence[Adapter | None]
"""The adapter of each row of a batch. If no row has one, it may be empty."""
TokenAdapters = tuple[RowAdapters, NDArray[np.int64]]
"""The adapters of a batch's rows, and the row of each token."""


def digests(adapters: RowAdapters) -> str:
    """Return what all ranks must have in common, if they are to apply the same adapters."""
    return repr([adapter and adapter.digest for adapter in adapters])


def join_adapters(parts: Sequence[TokenAdapters]) -> TokenAdapters:
    """Return the adapters of several batches whose tokens stand end to end. Each must list all its rows."""
    starts = accumulate((len(adapters) for adapters, _ in parts), initial=0)
    rows = [rows + start for (_, rows), start in zip(parts, starts, strict=False)]
    return [adapter for adapters, _ in parts for adapter in adapters], np.concatenate(rows)


class StepAdapters:
    """A plan depends only on which matrices have an update. It finds the updates at each replay, through
    `sorted_rows`, so loading or switching an adapter records nothing new."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._host = torch.zeros(capacity, LORA_ROW.itemsize // 8, dtype=torch.int64, device="cpu")
        self.sorted_rows, self._records = self._host.to(device), self._host.numpy()
        self._tokens: TokenAdapters | None = None
        self.distinct: list[Adapter] = []
        """The adapters that the step was loaded with."""
        self.max_rank = 0
        self.plan_key: Hashable = None
        """Steps with equal keys can replay the same plan."""

    def load(self, tokens: TokenAdapters | None) -> None:
        self.distinct = [] if tokens is None else [*filter(None, dict.fromkeys(tokens[0]))]
        if not self.distinct:
            self._tokens = self.plan_key = None
            return
        first, *others = self.distinct
        self._tokens, self.max_rank = tokens, max(adapter.max_rank for adapter in self.distinct)
        targets = first.targets.union(*(adapter.targets for adapter in others)) if others else first.targets
        self.plan_key = targets, self.max_rank
        self.narrow(len(self._records))

    def narrow(self, count: int) -> None:
        """Keep only the first `count` tokens."""
        if self._tokens is None:
            return
        adapters, rows = self._tokens
        self._tokens = adapters, rows = adapters, rows[:count]
        addresses = np.array([0 if adapter is None else adapter.address for adapter in adapters])[rows]
        order = addresses.argsort(kind="stable")
        self._records[: len(rows), 0], self._records[: len(rows), 1] = addresses[order], order
        if self.sorted_rows is not self._host:
            upload(self._host, self.sorted_rows)

    def find(self, key: int) -> LoraMatrix | None:
        """Return one of the step's updates of the matrix with this key, if it has any."""
        return next(filter(None, (adapter.matrices.get(key) for adapter in self.distinct)), None)

    def rows_of(self, adapter: Adapter) -> Tensor:
        """Return the indices of the tokens that have this adapter, on the device."""
        assert self._tokens is not None
        addresses = self._records[: len(self._tokens[1]), 0]
        start, stop = (int(addresses.searchsorted(adapter.address + offset)) for offset in (0, 1))
        return self.sorted_rows[start:stop, 1]
