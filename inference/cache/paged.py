"""Keys and values in pages, which sequences with a common beginning share.

A page is an ordinary allocation, freed with its last holder, so there is no pool to size, grow or leak from.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from ..cached import cached_property
from ..runtime.abi import CACHE_LAYER, PAGE_SLOTS, Table
from ..runtime.transfer import upload
from .dense import CacheShape
from .kv_format import decode, encode
from .view import CacheView, DenseView, Index


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class PageLayout:
    """Layer after layer, each as `[2, kv_heads, PAGE_SLOTS, slot size]`: its keys and then its values."""

    def __init__(self, shapes: Sequence[CacheShape]) -> None:
        self.dtype, self.device = shapes[0].dtype, shapes[0].device
        self.sizes = [each.size(2, PAGE_SLOTS) for each in shapes]
        parts = [math.prod(size[1:]) for size in self.sizes for _ in range(2)]
        *offsets, self.elements = accumulate(parts, initial=0)
        self.nbytes = self.elements * self.dtype.itemsize
        self.addresses = np.zeros(len(shapes), CACHE_LAYER)
        self.addresses["keys"], self.addresses["values"] = np.reshape(offsets, (-1, 2)).T * self.dtype.itemsize
        self.addresses["capacity"] = PAGE_SLOTS


class Page:
    def __init__(self, layout: PageLayout, original: "Page | None" = None) -> None:
        self._layout = layout
        with torch.inference_mode(False):  # Any caller's thread may write to it.
            self.memory = torch.empty(layout.elements, dtype=layout.dtype, device=layout.device)
            if original is not None:
                self.memory.copy_(original.memory)
        self.address = self.memory.data_ptr()

    @cached_property
    def layers(self) -> list[torch.Tensor]:
        sizes = self._layout.sizes
        return [part.view(size) for part, size in zip(self.memory.split([*map(math.prod, sizes)]), sizes, strict=True)]


Pages = tuple[Page, ...]


def from_dense(layout: PageLayout, view: DenseView, row: int, slots: range) -> Pages:
    """New pages, which begin with a copy of these slots."""
    pages = tuple(Page(layout) for _ in range(pages_for(len(slots))))
    for layer, pair in enumerate(view.layers):
        held = torch.stack([part[row, :, slots.start : slots.stop] for part in pair])
        for page, piece in zip(pages, held.split(PAGE_SLOTS, 2), strict=False):
            page.layers[layer][:, :, : piece.shape[2]] = piece
    return pages


def to_dense(pages: Pages, view: DenseView, row: int, first: int, slots: range) -> None:
    """Copies into these slots of a row. The pages begin at its slot `first`."""
    skipped, start = divmod(slots.start - first, PAGE_SLOTS)
    for layer, pair in enumerate(view.layers):
        held = torch.cat([page.layers[layer] for page in pages[skipped:]], 2)[:, :, start : start + len(slots)]
        for part, new in zip(pair, held, strict=True):
            part[row, :, slots.start : slots.stop] = new


class PagedView(CacheView):
    def __init__(self, layout: PageLayout, rows: list[Pages]) -> None:
        self.layout, self.rows, self.dtype = layout, rows, layout.dtype
        starts = accumulate(map(len, rows[:-1]), initial=len(rows))
        table = torch.from_numpy(np.array([*starts, *(page.address for row in rows for page in row)], np.int64))
        self._table = (
            table if layout.device.type == "cpu" else upload(table, table.new_empty(len(table), device=layout.device))
        )
        self.page_table = self._table.data_ptr()

    @property
    def addresses(self) -> NDArray[np.void]:
        return self.layout.addresses

    def read(self, layer: int, rows: Index, slots: Index, heads: Index = slice(None)) -> list[torch.Tensor]:
        """Joins the rows' pages. Shorter rows repeat their last one, in slots that no caller names."""
        if isinstance(rows, slice):
            chosen = self.rows[rows]
            rows = slice(None)
        else:
            chosen = [self.rows[row] for row in rows.flatten().tolist()]
            rows = torch.arange(len(chosen), device=rows.device).view(rows.shape)
        most = max(map(len, chosen))
        joined = torch.cat([row[min(at, len(row) - 1)].layers[layer] for row in chosen for at in range(most)], 2)
        return [decode(part[rows, heads, slots]) for part in joined.unflatten(2, (len(chosen), -1)).transpose(1, 2)]

    def locate(self, table: Table) -> list[tuple[Page, slice, slice]]:
        """Each run of tokens that fills successive slots of one page: the page, the slots and the tokens."""
        rows, slots = table["row"].tolist(), table["slot"].tolist()
        breaks = [
            t
            for t in range(len(table))
            if t == 0 or rows[t] != rows[t - 1] or slots[t] != slots[t - 1] + 1 or slots[t] % PAGE_SLOTS == 0
        ]
        runs = []
        for start, stop in pairwise([*breaks, len(table)]):
            page, slot = divmod(slots[start], PAGE_SLOTS)
            runs.append((self.rows[rows[start]][page], slice(slot, slot + stop - start), slice(start, stop)))
        return runs

    def write(self, layer: int, places: list[tuple[Page, slice, slice]], new: torch.Tensor) -> None:
        new = encode(new, self.dtype).permute(1, 2, 0, 3)
        for page, slots, tokens in places:
            page.layers[layer][:, :, slots] = new[:, :, tokens]
