"""What a multi-token prediction head keeps of one sequence. It only affects guesses, so any of it may be dropped."""

from collections import deque

import torch

from ..runtime.abi import PAGE_SLOTS
from .paged import LayerGroup, Page, PageTable, PageTables, pages_for

MAX_UNREAD_STATES = 256
"""How many hidden states wait for the head. It sees no more than this of a prompt."""
MAX_CONTEXT_PAGES = 16
"""The head forgets older tokens, so its memory and its time do not grow with the text."""


class MtpCache:
    """The head may skip tokens. Its slots are filled in order, whatever their tokens' positions."""

    def __init__(self) -> None:
        self._unread: deque[tuple[int, torch.Tensor]] = deque(maxlen=MAX_UNREAD_STATES)
        """The model's last hidden states that the head has not run on, each with its token's index."""
        self._pages: tuple[Page, ...] = ()
        self.length = 0
        """The number of slots that hold true tokens. Those of guessed tokens follow, and are overwritten."""
        self.guess: list[int] = []
        self.guess_start = 0
        """The index that the first token of `guess` would have in the sequence."""

    def add(self, start: int, hidden: torch.Tensor) -> None:
        """Keep the `[tokens, width]` hidden states of the tokens from `start` on. Some may be of a rejected draft."""
        self._drop_from(start)
        self._unread.extend(enumerate(hidden.unbind(), start))

    def reaches(self, num_computed: int) -> bool:
        """Tell whether the last of so many tokens has an unread state, without which the head cannot guess."""
        self._drop_from(num_computed)
        return bool(self._unread) and self._unread[-1][0] == num_computed - 1

    def take_unread(self) -> list[tuple[int, torch.Tensor]]:
        unread = list(self._unread)
        self._unread.clear()
        return unread

    def allocate(self, group: LayerGroup, new_slots: int) -> PageTables:
        """Make room for so many more slots. This may forget the oldest ones, and then lowers `length`."""
        forgotten = max(pages_for(self.length + new_slots) - MAX_CONTEXT_PAGES, 0)
        self._pages, self.length = self._pages[forgotten:], self.length - forgotten * PAGE_SLOTS
        self._pages += tuple(Page(group) for _ in range(pages_for(self.length + new_slots) - len(self._pages)))
        return (PageTable(0, self._pages),)

    def _drop_from(self, index: int) -> None:
        while self._unread and self._unread[-1][0] >= index:
            self._unread.pop()
