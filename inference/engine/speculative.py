"""Speculative decoding: guess a sequence's next tokens, and verify them in the same step as its last token.

A step samples after each drafted token as it would have anyway, and stops at the first sample that differs from the
draft. So the tokens are those of plain decoding, greedy or sampled.
"""

from ..system import budget
from .batch import Decode
from .draft_costs import ESTIMATE_DECAY, MAX_DRAFT_ROWS
from .learned_drafter import LearnedDrafter
from .request import DraftToken, Sequence
from .runner import Runner

_NUM_CODE_POINTS = 0x110000
# The probability that a match of 1, 2, 3, ... tokens goes on, over a mix of tasks. Each sequence starts from these.
_INITIAL_MATCH_PROBS = (0.2, 0.45, 0.6, 0.7, 0.75, 0.8, 0.85, 0.93)
_MAX_SEARCHED_NGRAM = 4  # Longer matches are found by following shorter ones.
_MIN_ACCEPT_PROB = 0.1


def add_drafts(decodes: list[Decode], runner: Runner, max_rows: int, learned: list[LearnedDrafter]) -> None:
    """Fill the spare rows of a memory-bound decode step with the likeliest draft tokens of any sequence."""
    if (spare_rows := min(MAX_DRAFT_ROWS, max_rows) - len(decodes)) <= 0:
        return
    limits = _draft_limits(decodes, runner, spare_rows)
    drafts = {sequence: _propose(sequence, runner, limit) for sequence, limit in limits.items()}
    if drafting_cost := sum(drafter.improve(drafts, limits, spare_rows) for drafter in learned):
        drafts = {sequence: _allowed(sequence, draft)[: limits[sequence]] for sequence, draft in drafts.items()}
    if candidates := [(token, decode) for decode in decodes for token in drafts[decode.sequence]]:
        candidates.sort(key=lambda candidate: -candidate[0].accept_prob)
        accept_probs = [token.accept_prob for token, _ in candidates[:spare_rows]]
        count = runner.draft_costs.best_choice(len(decodes), accept_probs, drafting_cost).num_tokens
        for token, decode in candidates[: _count_that_fits(count, runner)]:
            decode.draft.append(token.token_id)


def would_draft(decodes: list[Decode], runner: Runner, max_rows: int, learned: list[LearnedDrafter]) -> bool:
    """Tell whether a step with these sequences should have drafts, without running any of the `learned`."""
    trial = [Decode(request, sequence, []) for request, sequence, _ in decodes]
    add_drafts(trial, runner, max_rows, [])
    if (has_drafts := any(decode.draft for decode in trial)) or not learned:
        return has_drafts
    spare_rows = min(MAX_DRAFT_ROWS, max_rows) - len(decodes)
    limits = _draft_limits(decodes, runner, spare_rows)
    return any(drafter.plan({seq: [] for seq in limits}, limits, spare_rows).depth for drafter in learned)


def _draft_limits(decodes: list[Decode], runner: Runner, spare_rows: int) -> dict[Sequence, int]:
    return {sequence: min(spare_rows, _max_draft_length(sequence, runner)) for _, sequence, _ in decodes}


def _count_that_fits(count: int, runner: Runner) -> int:
    """Each draft token of a recurrent model writes a whole state, for which no memory has been set aside."""
    if not (count and runner.model.stack.is_recurrent):
        return count
    state_bytes = runner.model.cache_layout.recurrent_bytes
    free = budget.available(count * state_bytes, runner.device)
    return runner.ranks.all_min(count if count * state_bytes <= free else max(int(free // state_bytes), 0))


def _max_draft_length(sequence: Sequence, runner: Runner) -> int:
    if sequence.drafter is None:
        return 0
    remaining = sequence.params.max_new_tokens - sequence.num_generated - 1
    return min(remaining, runner.model.positions_left(sequence.next_position))


def _propose(sequence: Sequence, runner: Runner, max_tokens: int) -> list[DraftToken]:
    if sequence.drafter is None or max_tokens <= 0:
        return []
    draft = sequence.drafter.propose(sequence, max_tokens)
    if not all(0 <= token.token_id < runner.model.vocabulary for token in draft):
        draft = []
    return _allowed(sequence, draft)[:max_tokens]


def _allowed(sequence: Sequence, draft: list[DraftToken]) -> list[DraftToken]:
    mask = sequence.token_mask
    return draft if mask is None else mask.correct_draft(sequence.tokens[sequence.prompt_length :], draft)


class NgramDrafter:
    """Prompt lookup: finds the last few tokens earlier in the text, and guesses that what followed them follows again.

    Every guess is scored when the true token comes, whether or not it was run. So the estimates recover by themselves
    after drafting has stopped."""

    def __init__(self) -> None:
        self._text = ""
        """A character for each token, since strings are searched natively."""
        self._source, self._match_length = 0, 0
        """Where the guess at the next token stands, and how many tokens before it match the last ones."""
        self._match_probs = list(_INITIAL_MATCH_PROBS)

    def propose(self, sequence: Sequence, max_tokens: int) -> list[DraftToken]:
        tokens = sequence.tokens
        if not self._text:
            self._text = "".join([chr(token % _NUM_CODE_POINTS) for token in tokens[:-1]])
        for token in tokens[len(self._text) :]:
            self._observe(chr(token % _NUM_CODE_POINTS))
        draft: list[DraftToken] = []
        accept_prob = 1.0
        for ahead in range(max_tokens if self._match_length else 0):
            accept_prob *= self._match_probs[min(self._match_length + ahead, len(self._match_probs)) - 1]
            if accept_prob < _MIN_ACCEPT_PROB:
                break
            period = len(tokens) - self._source  # A match that reaches the end of the text repeats.
            draft.append(DraftToken(tokens[self._source + ahead % period], accept_prob))
        return draft

    def _observe(self, character: str) -> None:
        if self._match_length:
            hit, index = self._text[self._source] == character, min(self._match_length, len(self._match_probs)) - 1
            self._match_probs[index] += (hit - self._match_probs[index]) * (1 - ESTIMATE_DECAY)
            self._source, self._match_length = self._source + 1, self._match_length + 1 if hit else 0
        text = self._text = self._text + character
        for length in range(min(_MAX_SEARCHED_NGRAM, len(text) - 1), self._match_length, -1):
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                self._source, self._match_length = start + length, length
                break
