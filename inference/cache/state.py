"""`CacheState`: everything that a model has cached for the first tokens of one sequence."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .layout import CacheLayout
from .paged import Page, PageTable, PageTables, pages_for
from .recurrent import RecurrentState


class CacheState(NamedTuple):
    """An immutable value, which sequences and the prefix cache share freely. Pages are only appended to, so the slots
    before `length` never change."""

    layout: CacheLayout
    length: int
    """The number of tokens that are cached."""
    tables: PageTables
    recurrent: RecurrentState | None = None
    """The recurrent state after those tokens."""
    snapshots: Mapping[int, RecurrentState] = {}
    """Earlier recurrent states, by the number of tokens before them."""

    @classmethod
    def empty(cls, layout: CacheLayout) -> "CacheState":
        return cls(layout, 0, (PageTable(),) * len(layout.paged.groups))

    def buffers(self) -> Iterator[Page | RecurrentState]:
        """Yield each allocation that the state keeps alive, once."""
        for table in self.tables:
            yield from table.pages
        yield from {state for state in (self.recurrent, *self.snapshots.values()) if state is not None}

    def resumable_length(self, limit: int) -> int:
        """Return the greatest length, up to `limit`, from which a sequence can go on.

        A recurrent layer can resume only at a snapshot, and a windowed layer only where its window is still cached."""
        length = min(limit, self.length)
        if self.layout.recurrent_bytes and length < self.length:
            length = max((at for at in self.snapshots if at <= length), default=0)
        pairs = zip(self.layout.paged.groups, self.tables, strict=True)
        return length if all(table.num_evicted <= group.first_page_needed(length) for group, table in pairs) else 0

    def truncated(self, limit: int) -> "CacheState":
        """Return the longest resumable state of at most `limit` tokens."""
        if not (length := self.resumable_length(limit)):
            return CacheState.empty(self.layout)
        tables = tuple(PageTable(evicted, pages[: pages_for(length) - evicted]) for evicted, pages in self.tables)
        recurrent = self.recurrent if length == self.length else self.snapshots.get(length)
        snapshots = {at: state for at, state in self.snapshots.items() if at <= length}
        return CacheState(self.layout, length, tables, recurrent, snapshots)

    def covers(self, shorter: "CacheState") -> bool:
        """Tell whether it can resume wherever `shorter`, a state of the same first tokens, can."""
        pairs = zip(self.tables, shorter.tables, strict=True)
        has_pages = all(ours.num_evicted <= theirs.num_evicted for ours, theirs in pairs)
        has_snapshots = shorter.snapshots.keys() <= self.snapshots.keys()
        return has_pages and has_snapshots and self.resumable_length(shorter.length) == shorter.length
