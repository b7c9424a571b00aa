"""What a scheduler works on: requests, and the sequences that they continue."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch

from ..batching.encoder_keys import Encoded
from ..cache.paged import Page, PageLayout, Pages, pages_for
from ..cached import cached_property
from ..ops.plan.sample import Sampling, random_bits
from ..runtime.abi import PAGE_SLOTS

NOT_FINITE = "The logits are not finite: check the weights, or use bf16 or fp32 for fp16"


@dataclass(frozen=True)
class Rules:
    """How tokens are chosen, and when they end."""

    new_tokens: int
    sampling: Sampling = Sampling()  # noqa: RUF009  # It is frozen.
    banned_for: int = 0
    """The sampler's bans hold for this many new tokens."""
    ends: frozenset[int] = frozenset()
    from_logits: bool = False
    """The caller takes each sequence's `logits` and appends a token. Otherwise it runs on by itself."""

    @cached_property
    def unbanned(self) -> Sampling:
        return replace(self.sampling, banned=())


class Guess(NamedTuple):
    token: int
    chance: float
    """That it is right, and all those before it."""


class Drafter(Protocol):
    def propose(self, sequence: "Sequence", most: int) -> list[Guess]:
        """Guesses at the next tokens. They are checked in one step, and a wrong one only costs time."""


class Sequence:
    """A prompt and its continuation. Token `i` has slot `i` of the pages, and the position `first_position + i`."""

    request: "Request"

    def __init__(
        self, tokens: list[int], rules: Rules, seed: int = 0, first_position: int = 0, drafter: Drafter | None = None
    ) -> None:
        self.tokens, self.prompt_length = tokens, len(tokens)
        self.rules, self.seed, self.first_position, self.drafter = rules, seed, first_position, drafter
        self.done = False
        self.encoded: Encoded | None = None
        """What its cross-attention reads."""
        self.pages: Pages = ()
        self.cached = 0
        """The tokens whose keys and values are in the pages. The last is never counted, so it can always be run."""
        self.owns_last_page = True
        """Pages are only appended to, so one of their holders may go on writing. The others copy first."""
        self.long_rope = False
        """Whether its keys have longrope's second set of frequencies."""
        self.logits: list[torch.Tensor] = []
        """Of the next token, and then of those after each token of `draft`."""
        self.draft: list[int] = []
        self.twins: list[Sequence] = []
        """Those with the same prompt, which wait to share its pages."""
        self.waits_for_twin = False
        self.reserved = 0
        """The pages that the scheduler has found memory for."""
        self.due = 0
        """Prompts run in this order."""

    @property
    def made(self) -> int:
        return len(self.tokens) - self.prompt_length

    def record(self, ahead: int = 0) -> tuple[float, ...]:
        """The sampler's settings for the next token, or for a later one."""
        index, rules = self.made + ahead, self.rules
        sampling = rules.sampling if index < rules.banned_for else rules.unbanned
        return sampling.record((random_bits(self.seed, index) >> 11) / (1 << 53) if sampling.temperature else 0.0)

    def append(self, token: int) -> bool:
        """The token that was chosen after a step. Returns whether it was drafted, and so has been run as well."""
        self.tokens.append(token)
        self.cached = len(self.tokens) - 1
        if token in self.rules.ends or self.made >= self.rules.new_tokens:
            self.done = True
        drafted = not self.done and self.draft[:1] == [token]
        self.draft = self.draft[1:] if drafted else []
        self.logits = self.logits[1:] if drafted else []  # Last: without logits, another thread may run it.
        return drafted

    def share(self, pages: Pages, cached: int) -> None:
        """Begins with another's keys and values."""
        self.pages, self.cached, self.owns_last_page = pages[: pages_for(cached)], cached, False

    def make_room(self, slots: int) -> None:
        layout = self.request.layout
        if not self.owns_last_page:
            whole, rest = divmod(self.cached, PAGE_SLOTS)
            self.pages = (*self.pages[:whole], Page(layout, self.pages[whole])) if rest else self.pages[:whole]
            self.owns_last_page = True
        if (missing := pages_for(slots) - len(self.pages)) > 0:
            self.pages += tuple(Page(layout) for _ in range(missing))


def branch(sequences: list[Sequence], parents: list[int]) -> None:
    """Makes each sequence a copy of the one that it names, as beams do. All are waiting for their next token."""
    before = [(each.tokens, each.pages, each.cached, each.owns_last_page) for each in sequences]
    heirs: dict[int, Sequence] = {}
    for sequence, parent in zip(sequences, parents, strict=True):
        tokens, sequence.pages, sequence.cached, owned = before[parent]
        sequence.tokens = tokens.copy()
        sequence.owns_last_page = owned and heirs.setdefault(parent, sequence) is sequence


class Request:
    """One caller's sequences. They fail together."""

    def __init__(
        self, sequences: Iterable[Sequence], layout: PageLayout, together: bool = True, keeps_pages: bool = False
    ) -> None:
        """Unless they run `together`, they start as memory allows. With `keeps_pages` they hold theirs to the end."""
        self.sequences, self.layout, self.together, self.keeps_pages = list(sequences), layout, together, keeps_pages
        self.waiting = deque(self.sequences)
        self.running = 0
        self.error: Exception | None = None
        self.preempted = False
        fresh = not any(each.cached for each in self.sequences)  # A caller's own keys and values may be anything.
        self.reuses_prefixes = fresh and not any(each.encoded for each in self.sequences)
        """Whether its tokens alone decide its keys and values."""
        firsts: dict[tuple[object, ...], Sequence] = {}
        for each in self.sequences:
            each.request = self
            if fresh and len(self.sequences) > 1 and len(each.tokens) > 1:
                first = firsts.setdefault((each.encoded, each.first_position, *each.tokens), each)
                if first is not each:
                    first.twins.append(each)
                    each.waits_for_twin = True

    @property
    def done(self) -> bool:
        return not self.running and not self.waiting and self.error is None
