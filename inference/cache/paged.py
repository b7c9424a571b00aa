"""The paged KV cache, whose pages are shared by sequences that begin alike.

Layers with the same window form a group, and a page holds `PAGE_SLOTS` tokens for all layers of one group. A page is
an ordinary allocation, freed with its last holder, so there is no pool to size, grow or leak from.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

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


class LayerGroup:
    """The layers that share pages. Each lies in a page as `[2, kv_heads, PAGE_SLOTS, slot size]`: keys, then values.
    A layer whose keys are also its values has 1 in place of that 2."""

    def __init__(self, layers: list[int], shapes: Sequence[CacheShape], window: int) -> None:
        self.layers, self.window = layers, window
        self.dtype, self.device = shapes[0].dtype, shapes[0].device
        self.sizes = [shape.size(shape.parts, PAGE_SLOTS) for shape in shapes]
        *starts, self.page_elements = accumulate(map(math.prod, self.sizes), initial=0)
        last_parts = [(parts - 1) * math.prod(rest) for parts, *rest in self.sizes]
        self.page_bytes = self.page_elements * self.dtype.itemsize
        self.offsets = np.stack([starts, np.add(starts, last_parts)], 1) * self.dtype.itemsize
        """For each layer, the byte offsets of its keys and its values."""

    def first_page_needed(self, length: int) -> int:
        """Return the first page that the token after `length` tokens attends to."""
        return max(length + 1 - self.window, 0) // PAGE_SLOTS if self.window else 0


class Page:
    def __init__(self, group: LayerGroup, original: "Page | None" = None) -> None:
        self._group, self.nbytes = group, group.page_bytes
        with torch.inference_mode(False):  # Any caller's thread may write to it.
            self.memory = torch.empty(group.page_elements, dtype=group.dtype, device=group.device)
            if original is not None:
                self.memory.copy_(original.memory)
        self.address = self.memory.data_ptr()

    @cached_property
    def layers(self) -> dict[int, torch.Tensor]:
        group = self._group
        parts = self.memory.split([math.prod(size) for size in group.sizes])
        return {layer: part.view(size) for layer, part, size in zip(group.layers, parts, group.sizes, strict=True)}


class PageTable(NamedTuple):
    """One sequence's pages for one group of layers."""

    num_evicted: int = 0
    """How many pages before these have been dropped, because they lay behind the window."""
    pages: tuple[Page, ...] = ()


PageTables = tuple[PageTable, ...]
"""One table for each group."""


class PagedLayout:
    """How a model's layers are grouped into pages."""

    def __init__(self, shapes: Sequence[CacheShape], windows: Sequence[int], dtype: torch.dtype) -> None:
        self.dtype, self.groups = dtype, []
        self.addresses = np.zeros(len(shapes), CACHE_LAYER)
        self.addresses["capacity"] = PAGE_SLOTS
        self.has_window, distinct_windows = any(windows), sorted(set(windows))
        self.group_of_layer = [distinct_windows.index(window) for window in windows]
        for window in distinct_windows:
            layers = [layer for layer in range(len(shapes)) if windows[layer] == window]
            self.groups.append(group := LayerGroup(layers, [shapes[layer] for layer in layers], window))
            self.addresses["keys"][layers], self.addresses["values"][layers] = group.offsets.T
        self.page_bytes = sum(group.page_bytes for group in self.groups)
        """The size of one page of every group."""

    def allocate(self, slots: int) -> PageTables:
        return tuple(PageTable(0, tuple(Page(group) for _ in range(pages_for(slots)))) for group in self.groups)

    def from_dense(self, view: DenseView, row: int, slots: range) -> PageTables:
        """Return new pages that begin with a copy of these slots of a dense cache."""
        tables = self.allocate(len(slots))
        for layer, pair in enumerate(view.layers):
            source = torch.stack([part[row, :, slots.start : slots.stop] for part in pair])
            for page, piece in zip(tables[self.group_of_layer[layer]].pages, source.split(PAGE_SLOTS, 2), strict=False):
                page.layers[layer][:, :, : piece.shape[2]] = piece
        return tables

    def to_dense(self, tables: PageTables, view: DenseView, row: int, first_slot: int, slots: range) -> None:
        """Copy into these slots of a dense cache. The pages begin at its `first_slot`, and none has been evicted."""
        skipped, start = divmod(slots.start - first_slot, PAGE_SLOTS)
        for layer, pair in enumerate(view.layers):
            pages = tables[self.group_of_layer[layer]].pages[skipped:]
            source = torch.cat([page.layers[layer] for page in pages], 2)[:, :, start : start + len(slots)]
            for part, values in zip(pair, source, strict=True):
                part[row, :, slots.start : slots.stop] = values


class PagedView(CacheView):
    def __init__(self, layout: PagedLayout, rows: list[PageTables]) -> None:
        self.layout, self.rows, self.dtype = layout, rows, layout.dtype
        self._addresses = layout.addresses.copy()
        self._page_tables = [self._page_table(index, group.device) for index, group in enumerate(layout.groups)]
        self._addresses["pages"] = [self._page_tables[index].data_ptr() for index in layout.group_of_layer]

    def _page_table(self, group: int, device: torch.device) -> torch.Tensor:
        """Lay out one group's pages as `CacheLayer::pages` in params/step.h."""
        tables = [row[group] for row in self.rows]
        starts = accumulate((len(table.pages) for table in tables), initial=len(tables))
        entries = [start - table.num_evicted for table, start in zip(tables, starts, strict=False)]
        entries += [page.address for table in tables for page in table.pages]
        on_host = torch.from_numpy(np.array(entries, np.int64))
        return on_host if device.type == "cpu" else upload(on_host, on_host.new_empty(len(entries), device=device))

    @property
    def addresses(self) -> NDArray[np.void]:
        return self._addresses

    def read(self, layer: int, rows: Index, slots: Index, heads: Index = slice(None)) -> list[torch.Tensor]:
        """Concatenate the rows' pages. Where a row lacks a page, one that it has stands in; no query sees its slots."""
        group = self.layout.group_of_layer[layer]
        if isinstance(rows, slice):
            tables = [row[group] for row in self.rows[rows]]
            rows = slice(None)
        else:
            tables = [self.rows[row][group] for row in rows.flatten().tolist()]
            rows = torch.arange(len(tables), device=rows.device).view(rows.shape)
        first = min(table.num_evicted for table in tables)
        span = range(first, max(num_evicted + len(pages) for num_evicted, pages in tables))
        chosen = [pages[min(max(at - num_evicted, 0), len(pages) - 1)] for num_evicted, pages in tables for at in span]
        joined = torch.cat([page.layers[layer] for page in chosen], 2).unflatten(2, (len(tables), -1)).transpose(1, 2)
        if shift := first * PAGE_SLOTS:
            slots = slice(slots.start - shift, slots.stop - shift) if isinstance(slots, slice) else slots - shift
        parts = [decode(part[rows, heads, slots]) for part in joined]
        return [parts[0], parts[-1]]

    def locate(self, table: Table) -> list[tuple[int, int, slice, slice]]:
        """Return each run of tokens that fills successive slots of one page, as (row, page, slots, tokens)."""
        rows, slots = table["row"].tolist(), table["slot"].tolist()
        breaks = [
            t
            for t in range(len(table))
            if t == 0 or rows[t] != rows[t - 1] or slots[t] != slots[t - 1] + 1 or slots[t] % PAGE_SLOTS == 0
        ]
        runs = []
        for start, stop in pairwise([*breaks, len(table)]):
            page, slot = divmod(slots[start], PAGE_SLOTS)
            runs.append((rows[start], page, slice(slot, slot + stop - start), slice(start, stop)))
        return runs

    def write(self, layer: int, places: list[tuple[int, int, slice, slice]], new: torch.Tensor) -> None:
        new = encode(new, self.dtype).permute(1, 2, 0, 3)
        for row, page, slots, tokens in places:
            num_evicted, pages = self.rows[row][self.layout.group_of_layer[layer]]
            parts = pages[page - num_evicted].layers[layer]
            parts[:, :, slots] = new[: len(parts), :, tokens]
