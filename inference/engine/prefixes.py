"""The keys and values of earlier sequences, kept for prompts that begin alike."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from itertools import compress, count
from operator import ne
from typing import Any

from ..cache.paged import Page, Pages, pages_for
from ..runtime.abi import PAGE_SLOTS
from ..system import threads
from .sequence import Sequence

_SHORTEST = 8  # Fewer tokens do not repay the copy of a page.
_ENTRY_BYTES = 2_000_000  # An entry is allowed for each, which bounds their tokens' memory when pages are tiny.
_Key = tuple[Any, ...]
"""All else that keys and values depend on, and then the tokens."""


class PrefixCache:
    """In sorted order, the entry that shares most with a prompt is one of its two neighbours. Entries share pages,
    which are counted once, and the least recently used goes first."""

    def __init__(self, megabytes: float) -> None:
        self._limit = int(megabytes * 1e6)
        self._most_entries = max(self._limit // _ENTRY_BYTES, 16)
        self._lock = threads.fork_safe_lock()
        self._entries: OrderedDict[_Key, Pages] = OrderedDict()
        self._sorted: list[_Key] = []
        self._holders: Counter[Page] = Counter()
        self.nbytes = 0

    def find(self, sequence: Sequence) -> tuple[Pages, int]:
        """Pages that begin with some of its tokens, short of the last; and with how many."""
        with self._lock:
            key, shared = self._nearest(_key(sequence, len(sequence.tokens) - 1))
            if shared < _SHORTEST:
                return (), 0
            self._entries.move_to_end(key)
            return self._entries[key], shared

    def keep(self, sequence: Sequence) -> None:
        length = min(sequence.cached, self._limit // sequence.request.layout.nbytes * PAGE_SLOTS)
        if length < _SHORTEST:
            return
        key = _key(sequence, length)
        with self._lock:
            try:
                self._insert(key, sequence.pages[: pages_for(length)])
            except BaseException:  # Ctrl-C, between two changes that belong together.
                self.clear()
                raise

    def _insert(self, key: _Key, pages: Pages) -> None:
        nearest, shared = self._nearest(key)
        if shared == len(key) - 1:
            return
        if shared == len(nearest) - 1 > 0:  # The new entry holds all of it.
            self._drop(nearest)
        insort(self._sorted, key)
        self._entries[key] = pages
        self.nbytes += sum(page.memory.nbytes for page in pages if page not in self._holders)
        self._holders.update(pages)
        while self.nbytes > self._limit or len(self._entries) > self._most_entries:
            self._drop(next(iter(self._entries)))

    def clear(self) -> None:
        with self._lock:
            self._entries, self._sorted, self._holders, self.nbytes = OrderedDict(), [], Counter(), 0

    def _nearest(self, key: _Key) -> tuple[_Key, int]:
        at = bisect_left(self._sorted, key)
        neighbours = [(each, _common_length(each, key) - 1) for each in self._sorted[max(at - 1, 0) : at + 1]]
        return max(neighbours, key=lambda pair: pair[1], default=((), 0))

    def _drop(self, key: _Key) -> None:
        del self._sorted[bisect_left(self._sorted, key)]
        for page in self._entries.pop(key):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self.nbytes -= page.memory.nbytes


def _key(sequence: Sequence, length: int) -> _Key:
    return (str(sequence.request.layout.dtype), sequence.long_rope, sequence.first_position), *sequence.tokens[:length]


def _common_length(first: _Key, second: _Key) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
