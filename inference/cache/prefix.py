"""The prefix cache: the states of earlier sequences, kept for prompts that begin with the same tokens."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any

from ..runtime.abi import PAGE_SLOTS
from ..system import threads
from .features import FeatureCache
from .paged import Page, pages_for
from .recurrent import RecurrentState
from .state import CacheState

MIN_PREFIX_TOKENS = 8  # Fewer tokens do not repay the copy of a page.
_BYTES_PER_ENTRY = 2_000_000  # Limits the number of entries, and so the memory of their keys when pages are tiny.
Namespace = tuple[str | int, ...]
"""Everything besides the tokens that a state depends on. Sequences share states only within a namespace."""
_Key = tuple[Any, ...]
"""The namespace, and then the tokens."""


class PrefixCache:
    """A thread-safe LRU cache. Buffers that entries share are counted once.

    The keys are kept sorted, so the entries that share most with a prompt lie next to its place among them."""

    def __init__(self, megabytes: float) -> None:
        self._max_bytes = int(megabytes * 1e6)
        self._max_entries = max(self._max_bytes // _BYTES_PER_ENTRY, 16)
        self._lock = threads.fork_safe_lock()
        self.image_features = FeatureCache(self._max_bytes)
        """It has a budget of its own, but is emptied with the prefixes."""
        self.clear()

    def clear(self) -> None:
        self.image_features.clear()
        with self._lock:
            self._entries: OrderedDict[_Key, CacheState] = OrderedDict()
            self._sorted_keys: list[_Key] = []
            self._reference_counts: Counter[Page | RecurrentState] = Counter()
            self.nbytes = 0

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> tuple[CacheState | None, int]:
        """Return the longest state from which these tokens can resume, and the most tokens that any entry shares with
        them. The second is greater than the first's length where an entry cannot resume at the end of the match."""
        key, best_key, best_length, longest_match = (namespace, *tokens), None, MIN_PREFIX_TOKENS - 1, 0
        with self._lock:
            for neighbours in self._neighbours(key):
                for other, match in neighbours:
                    longest_match = max(longest_match, match)
                    if match <= best_length:
                        break
                    if (length := self._entries[other].resumable_length(match)) > best_length:
                        best_key, best_length = other, length
            if best_key is None:
                return None, longest_match
            self._entries.move_to_end(best_key)
            return self._entries[best_key].truncated(best_length), longest_match

    def insert(self, namespace: Namespace, tokens: Sequence[int], state: CacheState) -> None:
        """Keep the state of the first `state.length` tokens, or as many of its first pages as fit."""
        state = state.truncated(state.length)
        if _size(state) > self._max_bytes:
            lengths = range(PAGE_SLOTS, pages_for(state.length) * PAGE_SLOTS, PAGE_SLOTS)
            num_pages = bisect_right(lengths, self._max_bytes, key=lambda length: _size(state.truncated(length)))
            state = state.truncated(num_pages * PAGE_SLOTS)
        if state.length < MIN_PREFIX_TOKENS:
            return
        with self._lock:
            try:
                self._insert((namespace, *tokens[: state.length]), state)
            except BaseException:  # Ctrl-C may come between two changes that belong together.
                self.clear()
                raise

    def _insert(self, key: _Key, state: CacheState) -> None:
        before, after = (next(neighbours, None) for neighbours in self._neighbours(key))
        if after and after[1] == state.length and self._entries[after[0]].covers(state):
            return
        if key in self._entries:
            self._remove(key)
        if before and before[1] == len(before[0]) - 1 and state.covers(self._entries[before[0]]):
            self._remove(before[0])
        insort(self._sorted_keys, key)
        self._entries[key] = state
        self.nbytes += sum(buffer.nbytes for buffer in state.buffers() if buffer not in self._reference_counts)
        self._reference_counts.update(state.buffers())
        while self.nbytes > self._max_bytes or len(self._entries) > self._max_entries:
            self._remove(next(iter(self._entries)))

    def _neighbours(self, key: _Key) -> list[Iterator[tuple[_Key, int]]]:
        """Return the keys before this one and the keys from it on, nearest first, each with the tokens in common."""
        keys, at = self._sorted_keys, bisect_left(self._sorted_keys, key)
        sides = range(at - 1, -1, -1), range(at, len(keys))
        return [((keys[index], _common_length(keys[index], key) - 1) for index in side) for side in sides]

    def _remove(self, key: _Key) -> None:
        del self._sorted_keys[bisect_left(self._sorted_keys, key)]
        for buffer in self._entries.pop(key).buffers():
            self._reference_counts[buffer] -= 1
            if not self._reference_counts[buffer]:
                del self._reference_counts[buffer]
                self.nbytes -= buffer.nbytes


def _size(state: CacheState) -> int:
    return sum(buffer.nbytes for buffer in state.buffers())


def _common_length(first: _Key, second: _Key) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
