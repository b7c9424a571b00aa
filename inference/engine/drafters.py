"""Guesses at a sequence's next tokens, from its own text or from a smaller model.

A step samples after each guessed token as it would have anyway, and stops at the first that differs. So the tokens
are those of plain decoding, greedy or sampled.
"""

from dataclasses import replace

from .runner import Runner
from .scheduler import Scheduler
from .sequence import Guess, Request, Sequence

_CHARACTERS = 0x110000
# The chance that a match of 1, 2, 3, ... tokens goes on, over a mix of tasks. Each sequence starts from these.
_CHANCES = (0.2, 0.45, 0.6, 0.7, 0.75, 0.8, 0.85, 0.93)
_MEMORY = 0.95  # What is left of a guess's weight after the next.
_SEARCHED = 4  # Longer matches are found by following these.
_HOPELESS = 0.1


class Lookup:
    """Finds the last few tokens earlier in the text, and guesses that what followed them follows again.

    Every guess is scored when the true token comes, whether it was run or not. So backing off costs nothing to undo.
    """

    def __init__(self) -> None:
        self._text = ""
        """A character for each token, since strings are searched natively."""
        self._source, self._matched = 0, 0
        """Where the guess at the next token is, and how many tokens before it match the last ones."""
        self._chances = list(_CHANCES)

    def propose(self, sequence: Sequence, most: int) -> list[Guess]:
        tokens = sequence.tokens
        if not self._text:
            self._text = "".join([chr(token % _CHARACTERS) for token in tokens[:-1]])
        for token in tokens[len(self._text) :]:
            self._read(chr(token % _CHARACTERS))
        guesses: list[Guess] = []
        chance = 1.0
        for ahead in range(most if self._matched else 0):
            kind = min(self._matched + ahead, len(_CHANCES)) - 1
            chance *= self._chances[kind]
            if chance < _HOPELESS:
                break
            period = len(tokens) - self._source  # A match that reaches the end repeats.
            guesses.append(Guess(tokens[self._source + ahead % period], chance))
        return guesses

    def _read(self, character: str) -> None:
        if self._matched:
            hit, kind = self._text[self._source] == character, min(self._matched, len(_CHANCES)) - 1
            self._chances[kind] += (hit - self._chances[kind]) * (1 - _MEMORY)
            self._source, self._matched = self._source + 1, self._matched + 1 if hit else 0
        text = self._text = self._text + character
        for length in range(min(_SEARCHED, len(text) - 1), self._matched, -1):
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                self._source, self._matched = start + length, length
                break


class Assistant:
    """Another converted model drafts, with the sequence's own settings and random numbers: the closer its
    distribution, the likelier the same pick."""

    def __init__(self, runner: Runner, longest: int) -> None:
        self._runner, self._longest = runner, longest
        self._length = min(longest, 4)
        self._own: Sequence | None = None
        self._drafted, self._chance = 0, 0.8

    def propose(self, sequence: Sequence, most: int) -> list[Guess]:
        tokens, model, last = sequence.tokens, self._runner.model, self._own
        most = min(most, model.room_after(sequence.first_position + len(tokens)))
        known = 0 if last is None else min(last.cached, self._adapt(last, tokens), len(tokens) - 1)
        if most <= 0 or not all(0 <= token < model.vocabulary for token in tokens[known:]):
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
        scheduler.drop_queued()
        draft = own.tokens[len(tokens) :]
        self._drafted = len(draft)
        return [Guess(token, self._chance**place) for place, token in enumerate(draft, 1)]

    def _adapt(self, last: Sequence, tokens: list[int]) -> int:
        """How many of its last tokens were right. Drafts lengthen after one that held, and shorten after others."""
        right = len(last.tokens) - self._drafted
        while right < min(len(last.tokens), len(tokens)) and last.tokens[right] == tokens[right]:
            right += 1
        if self._drafted:
            # The token after a draft that was cut short also tells of it, and nothing tells of the later ones.
            missed = right < min(len(last.tokens), len(tokens))
            held = right - (len(last.tokens) - self._drafted)
            self._chance += (held / max(held + missed, 1) - self._chance) * (1 - _MEMORY ** (held + missed))
            self._length = min(self._length + 1, self._longest) if held == self._drafted else max(self._length - 1, 1)
        return right
