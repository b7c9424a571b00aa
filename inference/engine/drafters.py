"""Guesses at a sequence's next tokens, from its own text or from a smaller model.

A step samples after each guessed token as it would have anyway, and stops at the first that differs. So the tokens
are those of plain decoding, greedy or sampled.
"""

from dataclasses import replace

from .runner import Runner
from .scheduler import Scheduler
from .sequence import Request, Sequence

_CHARACTERS = 0x110000


class Lookup:
    def propose(self, sequence: Sequence, most: int) -> list[int]:
        return []


class Assistant:
    """Another converted model drafts, with the sequence's own settings and random numbers: the closer its
    distribution, the likelier the same pick."""

    def __init__(self, runner: Runner, longest: int) -> None:
        self._runner, self._longest = runner, longest
        self._length = min(longest, 4)
        self._own: Sequence | None = None
        self._drafted = 0

    def propose(self, sequence: Sequence, most: int) -> list[int]:
        tokens, model, last = sequence.tokens, self._runner.model, self._own
        most = min(most, model.room_after(sequence.first_position + len(tokens)))
        known = 0 if last is None else min(last.cached, self._adapt(last, tokens), len(tokens) - 1)
        if most <= 0 or not all(0 <= token < model.embed_tokens.outputs for token in tokens[known:]):
            return []
        count = min(most, self._length)
        rules = replace(sequence.rules, new_tokens=sequence.made + count, from_logits=False)
        own = self._own = Sequence(tokens.copy(), rules, sequence.seed, sequence.first_position)
        own.prompt_length = sequence.prompt_length
        if last is not None:
            own.pages, own.cached, own.owns_last_page = last.pages, known, last.owns_last_page
            own.long_rope = last.long_rope
        request, scheduler = Request([own], self._runner.layout(seen=False), keeps_pages=True), Scheduler(self._runner)
        request.reuses_prefixes = False  # Wrong guesses are overwritten, which a shared page must never be.
        scheduler.add(request)
        for _ in range(count):  # So a long prompt goes in over several calls, and other callers get their turns.
            scheduler.step()
        draft = own.tokens[len(tokens) :]
        self._drafted = len(draft)
        return draft

    def _adapt(self, last: Sequence, tokens: list[int]) -> int:
        """How many of its last tokens were right. Drafts lengthen after one that held, and shorten after others."""
        right = len(last.tokens) - self._drafted
        while right < min(len(last.tokens), len(tokens)) and last.tokens[right] == tokens[right]:
            right += 1
        if self._drafted:
            self._length = min(self._length + 1, self._longest) if right == len(last.tokens) else max(self._length - 1, 1)
        return right
