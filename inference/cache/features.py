"""The features of recent images, kept so that another question about one does not run the vision tower again."""

from collections import OrderedDict
from typing import Any

from ..system import threads


class FeatureCache:
    """A thread-safe LRU cache, keyed by digest."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._lock = max_bytes, threads.fork_safe_lock()
        self._entries: OrderedDict[int, tuple[Any, int]] = OrderedDict()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def find(self, digest: int) -> Any:
        with self._lock:
            if digest not in self._entries:
                return None
            self._entries.move_to_end(digest)
            return self._entries[digest][0]

    def insert(self, digest: int, features: Any, nbytes: int) -> None:
        if nbytes > self.max_bytes:
            return
        with self._lock:
            self._entries[digest] = features, nbytes
            total = sum(size for _, size in self._entries.values())
            while total > self.max_bytes:
                total -= self._entries.popitem(last=False)[1][1]
