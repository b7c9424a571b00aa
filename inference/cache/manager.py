"""`CacheManager`: the only writer of a running sequence's KV pages and recurrent state.

A sequence's cache goes through these calls:

    admit -> reuse_prefix or fork -> (allocate -> the step runs -> commit)* -> release

`allocate` provides the memory that a step writes, and `commit` makes the step count. A step that is never committed,
such as a rejected draft or an interrupted chunk, leaves the sequence as it was.

KV pages belong to groups, which are the layers that share a window size. Recurrent state cannot be rewound, so it is
kept at chosen lengths, as snapshots from which a later prompt can resume. A `CacheState` holds all of these.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch

from ..runtime.abi import PAGE_SLOTS
from ..system import budget, resident
from .layout import CacheLayout
from .mtp import MtpCache
from .paged import LayerGroup, Page, PagedView, PageTable, pages_for
from .prefix import Namespace, PrefixCache
from .recurrent import RecurrentState, StatePool
from .state import CacheState

GENERATION_PROMPT_TOKENS = 16
"""A chat's next turn may render the end of this turn's prompt differently, so a snapshot is taken this far before."""
MAX_SNAPSHOT_INTERVAL = 4096
_NEVER_FITS = -1  # Below any count, so it wins the minimum over ranks, and all of them raise together.


@dataclass(eq=False)
class SequenceCache:
    """The manager's record of one sequence. The engine sets only `namespace`, `media`, `mtp` and `draft`."""

    tokens: list[int]
    """The sequence's own list, which grows as it generates."""
    prompt_length: int
    initial: CacheState
    """The state that the sequence starts from, and returns to if it is preempted."""
    keep_cache: bool = False
    """The caller will read the state, so it outlives the sequence, until `free`."""
    evict_windows: bool = True
    """Whether pages are dropped once they lie behind a sliding window."""
    namespace: Namespace | None = None
    """Where it belongs in the prefix cache. None keeps it out."""
    media: dict[range, int] = field(default_factory=dict)
    """The tokens of each image or sound, and its digest."""
    state: CacheState = field(init=False)
    owns_last_page: bool = False
    """Whether it may append to its last page. Other sequences that share a partly filled page copy it first."""
    reserved_length: int = 0
    """The number of tokens for which memory has been set aside."""
    expected_fork_length: int = 0
    """The number of tokens that it will get by a fork, and so needs no memory for."""
    num_reused: int = 0
    """The number of prompt tokens that it got from the prefix cache."""
    uncommitted: dict[int, RecurrentState] = field(default_factory=dict)
    """The recurrent states that a step writes, keyed by sequence length."""
    branch_point: int = 0
    """The length of a prefix that matched a cached prompt, but had no state to resume from. The state is saved there,
    so that the next prompt with this prefix finds it."""
    mtp: MtpCache = field(default_factory=MtpCache)
    """What a multi-token prediction head keeps. Its size is bounded, and no memory is set aside for it."""
    draft: "SequenceCache | None" = None
    """A draft model's cache for the same sequence. It is released and freed with this one."""

    def __post_init__(self) -> None:
        self.state = self.initial

    def prefix_key(self) -> list[int]:
        """Return the tokens, with the first of each medium replaced by a negative number that its digest gives."""
        key = self.tokens.copy()
        for span, digest in self.media.items():
            key[span.start] = -1 - digest
        return key


class RecurrentIO(NamedTuple):
    """The recurrent states of one sequence in one step."""

    read: RecurrentState | None
    """None stands for zeros."""
    write: dict[int, RecurrentState]
    """Keyed by the sequence's length at that point."""


class CacheManager:
    """Not thread-safe. The ranks of a sharded model must make the same calls."""

    def __init__(self, prefix_cache: PrefixCache, chunk_size: int, min_over_ranks: Callable[[int], int]) -> None:
        """`chunk_size` is the most tokens in a step. `min_over_ranks` is an all-reduce, by which ranks with different
        amounts of free memory decide alike."""
        self._prefix_cache, self._chunk_size, self._min_over_ranks = prefix_cache, chunk_size, min_over_ranks
        self._admitted: set[SequenceCache] = set()
        self._last_view: PagedView | None = None
        self._state_pool = StatePool()
        self._freed_since_trim = self._request_waits = False

    # Memory

    def share_memory_with(self, other: "CacheManager") -> None:
        """Keep one account with another model's manager. Neither may have admitted a sequence yet."""
        self._prefix_cache, self._admitted = other._prefix_cache, other._admitted

    def admit(self, lengths: dict[SequenceCache, int], all_or_none: bool, is_draft: bool = False) -> int:
        """Set memory aside for each cache to reach its length, in order. Return how many fit now.

        Raise `MemoryError` if there would be no room even with all other sequences gone. A cache that has been
        admitted before is admitted again to grow. A draft model's cache gets only memory that nothing else wants."""
        if is_draft and self._request_waits:
            return 0
        device, others = next(iter(lengths)).state.layout.device, self._admitted - lengths.keys()
        cumulative_bytes = list(accumulate(self._missing_bytes(cache, length) for cache, length in lengths.items()))
        reserved_by_others = sum(self._missing_bytes(cache, cache.reserved_length) for cache in others)
        free = (budget.available if is_draft else self._free_bytes)(reserved_by_others + cumulative_bytes[-1], device)

        required, unreserved = cumulative_bytes[-1 if all_or_none else 0], free - reserved_by_others
        if required <= unreserved:
            count = bisect_right(cumulative_bytes, unreserved)
        else:
            count = 0 if required <= free + held_bytes(others) else _NEVER_FITS
        if (count := self._min_over_ranks(count)) == _NEVER_FITS:
            raise budget.refusal(required, free, "The KV cache")
        self._request_waits = not is_draft and count < len(lengths)
        for cache, length in list(lengths.items())[:count]:
            cache.reserved_length = pages_for(length) * PAGE_SLOTS
            self._admitted.add(cache)
        return count

    def release(self, cache: SequenceCache, save_prefix: bool) -> None:
        """End a finished sequence's reservation, and free its state unless the caller will read it."""
        if save_prefix:
            for saved in filter(None, (cache.draft, cache)):
                self._save_prefix(saved, saved.state)
        if cache.keep_cache:
            self.free_draft(cache)
            cache.reserved_length = 0
        else:
            self.free(cache)

    def free(self, cache: SequenceCache) -> None:
        """Free everything that the sequence has computed. A preempted one is admitted again, and recomputes it."""
        self._set_state(cache, cache.initial)
        cache.reserved_length = cache.expected_fork_length = cache.branch_point = 0
        cache.mtp = MtpCache()
        self.free_draft(cache)
        self._admitted.discard(cache)
        self._state_pool.trim(num_spare=len(self._admitted))
        self._last_view, self._freed_since_trim = None, True

    def free_draft(self, cache: SequenceCache) -> None:
        if cache.draft is not None:
            self.free(cache.draft)
            cache.draft = None

    def _missing_bytes(self, cache: SequenceCache, length: int) -> int:
        """Return how much more memory the cache will hold at its peak, on its way to `length` tokens."""
        layout = cache.state.layout
        tables = zip(layout.paged.groups, cache.state.tables, strict=True)
        page_bytes = sum(self._missing_pages(cache, length, group, table) * group.page_bytes for group, table in tables)
        if not layout.recurrent_bytes:
            return page_bytes
        snapshots = self._snapshot_lengths(cache, max(cache.state.length, cache.expected_fork_length), length)
        working_states = 2 if cache.state.recurrent is None else 1  # A step reads one state, and writes another.
        return page_bytes + (len(snapshots) + working_states) * layout.recurrent_bytes

    def _missing_pages(self, cache: SequenceCache, length: int, group: LayerGroup, table: PageTable) -> int:
        usable = len(table.pages) if cache.owns_last_page else max(len(table.pages) - 1, 0)  # Else it is copied.
        if group.window and cache.evict_windows:
            peak = pages_for(group.window + self._chunk_size) + 1  # The window may begin in the middle of a page.
            return max(min(pages_for(length), peak) - usable, 0)
        return max(pages_for(length) - max(usable, cache.expected_fork_length // PAGE_SLOTS), 0)

    def _free_bytes(self, wanted: int, device: torch.device) -> float:
        """Return the free memory. If that is less than is `wanted`, first empty the prefix cache and trim the heap."""
        free = budget.available(wanted, device)  # It skips the lookup if little is wanted.
        if wanted <= free or not (self._prefix_cache.nbytes or self._state_pool or self._freed_since_trim):
            return free
        self._prefix_cache.clear()
        self._state_pool.trim()
        resident.trim_heap()
        self._freed_since_trim = False
        return budget.available(wanted, device)

    # Sharing

    def reuse_prefix(self, cache: SequenceCache) -> None:
        """Skip the tokens that the prefix cache has. The last token always runs, since its logits are needed."""
        if cache.namespace is None:
            return
        found, longest_match = self._prefix_cache.find(cache.namespace, cache.prefix_key()[:-1])
        state = found or cache.state
        # Ranks may have dropped different entries, so each may be able to resume at different lengths.
        length = self._min_over_ranks(state.length)
        if length > cache.state.length and self._min_over_ranks(state.resumable_length(length)) == length:
            if len(cache.tokens) == cache.prompt_length:  # Else it was preempted, and finds its own prompt.
                cache.num_reused = min(cache.num_reused + length - cache.state.length, length)
            self._set_state(cache, state.truncated(length))
        if longest_match >= cache.state.length + PAGE_SLOTS:
            cache.branch_point = longest_match

    def expect_fork(self, cache: SequenceCache, expected: bool) -> None:
        """Say, before `admit`, whether the cache will get its prompt by a `fork`."""
        cache.expected_fork_length = cache.prompt_length - 1 if expected else 0

    def fork(self, parent: SequenceCache, child: SequenceCache) -> None:
        """Let the child continue from the parent's state. It copies the last page when it first writes to it."""
        # Truncating drops the pages that are allocated for the parent's uncommitted tokens.
        self._set_state(child, parent.state.truncated(parent.state.length))

    def reorder(self, caches: Sequence[SequenceCache], parents: Sequence[int]) -> None:
        """Make each cache continue from the one at its index in `parents`, as beam search does."""
        states = [cache.state for cache in caches]
        unclaimed = {index for index, cache in enumerate(caches) if cache.owns_last_page}
        for cache, parent in zip(caches, parents, strict=True):
            self._set_state(cache, states[parent])
            cache.owns_last_page = parent in unclaimed
            unclaimed.discard(parent)

    def _set_state(self, cache: SequenceCache, state: CacheState) -> None:
        cache.state, cache.owns_last_page, cache.uncommitted = state, False, {}

    def _save_prefix(self, cache: SequenceCache, state: CacheState) -> None:
        if cache.namespace is not None:
            self._prefix_cache.insert(cache.namespace, cache.prefix_key(), state)

    # Steps

    def allocate(self, cache: SequenceCache, start: int, commit_lengths: range) -> RecurrentIO:
        """Provide memory for a step that runs the tokens from `start` up to the last of `commit_lengths`.

        The step may later be committed at any of those lengths: one for a prefill chunk, and k + 1 for a decode with k
        draft tokens. `start` is beyond the committed length only if the step is launched behind an uncommitted one."""
        stop = commit_lengths[-1]
        self._allocate_pages(cache, stop)
        layout = cache.state.layout
        if not layout.recurrent_bytes:
            return RecurrentIO(None, {})
        if start == cache.state.length:
            cache.uncommitted = {}
        lengths = {*commit_lengths, *self._snapshot_lengths(cache, start, stop)}
        outputs = {at: self._state_pool.take(layout.states.recurrent_size, layout.device) for at in lengths}
        cache.uncommitted |= outputs
        return RecurrentIO(cache.uncommitted.get(start, cache.state.recurrent), outputs)

    def view(self, caches: Sequence[SequenceCache]) -> PagedView:
        """Return the page tables for a step. In most decode steps they are those of the step before."""
        layout, rows = caches[0].state.layout.paged, [cache.state.tables for cache in caches]
        if self._last_view is None or self._last_view.layout is not layout or self._last_view.rows != rows:
            self._last_view = PagedView(layout, rows)
        return self._last_view

    def commit(self, cache: SequenceCache, length: int) -> None:
        """Count the first `length` tokens as cached, now that a step has run them."""
        before, written = cache.state, cache.uncommitted
        snapshots = before.snapshots
        if written:
            if new := {at: written[at] for at in self._snapshot_lengths(cache, before.length, length)}:
                snapshots = {**snapshots, **new}
            cache.uncommitted = {at: state for at, state in written.items() if at > length}
        cache.state = CacheState(before.layout, length, before.tables, written.get(length), snapshots)
        for worth_saving in cache.branch_point, cache.prompt_length - 1:
            if before.length < worth_saving <= length:
                self._save_prefix(cache, cache.state.truncated(worth_saving))
        if before.layout.paged.has_window and cache.evict_windows:
            self._evict_behind_windows(cache)

    def _allocate_pages(self, cache: SequenceCache, length: int) -> None:
        state, tables = cache.state, []
        if cache.owns_last_page and length <= pages_for(state.length) * PAGE_SLOTS:
            return
        for group, (num_evicted, pages) in zip(state.layout.paged.groups, state.tables, strict=True):
            if not cache.owns_last_page:  # Copy on write.
                num_full = state.length // PAGE_SLOTS - num_evicted
                copied = (Page(group, pages[num_full]),) if state.length % PAGE_SLOTS else ()
                pages = pages[:num_full] + copied
            if (missing := pages_for(length) - num_evicted - len(pages)) > 0:
                pages += tuple(Page(group) for _ in range(missing))
            tables.append(PageTable(num_evicted, pages))
        cache.state, cache.owns_last_page = state._replace(tables=tuple(tables)), True

    def _evict_behind_windows(self, cache: SequenceCache) -> None:
        state = cache.state
        resume_from = state.length
        # Keep enough pages to resume anywhere in the prompt's last chunk: prompts often differ only near their ends.
        if cache.namespace is not None and state.length < cache.prompt_length - 1:
            resume_from = min(resume_from, cache.prompt_length - 1 - self._chunk_size)
        tables = list(state.tables)
        for index, (group, (num_evicted, pages)) in enumerate(zip(state.layout.paged.groups, tables, strict=True)):
            if (first := group.first_page_needed(resume_from)) > num_evicted:
                tables[index] = PageTable(first, pages[first - num_evicted :])
                cache.state, self._last_view = state._replace(tables=tuple(tables)), None

    def _snapshot_lengths(self, cache: SequenceCache, start: int, stop: int) -> list[int]:
        """Return the lengths after `start` and up to `stop` at which the recurrent state is kept for later prompts."""
        if cache.namespace is None:
            return []
        interval, prompt_end = _snapshot_interval(cache.state.layout), cache.prompt_length - 1
        regular = range(start - start % interval + interval, stop + 1, interval)
        after_media = max((span.stop for span in cache.media), default=0)  # Another question may follow there.
        special = prompt_end, prompt_end - GENERATION_PROMPT_TOKENS, cache.branch_point, after_media
        return [*regular, *(at for at in special if start < at <= stop)]


def _snapshot_interval(layout: CacheLayout) -> int:
    """Return the spacing at which snapshots take at most half as much memory as the KV cache."""
    num_pages = math.ceil(2 * layout.recurrent_bytes / max(layout.paged.page_bytes, 1))
    return min(num_pages * PAGE_SLOTS, MAX_SNAPSHOT_INTERVAL)


def held_bytes(caches: set[SequenceCache]) -> int:
    """Return the memory that preempting these sequences would free."""
    buffers = {buffer for cache in caches for buffer in cache.state.buffers()}
    return sum(buffer.nbytes for buffer in buffers.difference(*(cache.initial.buffers() for cache in caches)))
