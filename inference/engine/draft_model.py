"""Speculative decoding with a draft model, which transformers calls an assistant."""

from dataclasses import replace

from ..cache.state import CacheState
from .core import EngineCore
from .draft_costs import ESTIMATE_DECAY
from .request import DraftToken, Request, Sequence
from .runner import Runner


class ModelDrafter:
    """Another converted model drafts with the sequence's own settings and random numbers. The closer its distribution
    is to the main model's, the likelier it is to pick the same token."""

    def __init__(self, runner: Runner, max_length: int) -> None:
        self._runner, self._max_length = runner, max_length
        self._length, self._accept_rate = min(max_length, 4), 0.8
        self._tokens: list[int] = []
        """The tokens of the last call, followed by its draft."""
        self._num_drafted, self._long_rope = 0, False
        self._states: list[CacheState] = []
        """The draft model's cache after each step of the last call. One of them ends before the first wrong token."""

    def propose(self, sequence: Sequence, max_tokens: int) -> list[DraftToken]:
        tokens, model = sequence.tokens, self._runner.model
        num_correct = min(self._score_last_draft(tokens), len(tokens) - 1)
        past = next((state for state in reversed(self._states) if state.length <= num_correct), None)
        if self._long_rope != model.uses_long_rope(sequence.next_position):
            past = None
        count = min(max_tokens, self._length, model.positions_left(sequence.next_position))
        if count <= 0 or not all(0 <= token < model.vocabulary for token in tokens[past.length if past else 0 :]):
            return []

        params = replace(
            sequence.params, max_new_tokens=sequence.num_generated + count, return_logits=False, logprobs=None
        )
        own = Sequence(replace(sequence.prompt, past=past, media=(), adapter=None), params, sequence.seed)
        own.set_tokens(tokens)
        own.prefill_length = len(tokens) - 1
        core = EngineCore(self._runner)
        core.add(Request([own], model.internal_cache_layout, keep_cache=True, use_prefix_cache=False))
        self._states, self._long_rope = [past] if past else [], own.long_rope
        for _ in range(count):  # A long prompt thus goes in over several calls, and other callers get their turns.
            core.step()
            self._states.append(own.cache.state)
        core.drop_launched_step()
        self._tokens, self._num_drafted = own.tokens, len(own.tokens) - len(tokens)
        return [DraftToken(token, self._accept_rate**place) for place, token in enumerate(own.tokens[len(tokens) :], 1)]

    def _score_last_draft(self, tokens: list[int]) -> int:
        """Return how many of the last call's tokens turned out right, and adapt the length of the next draft."""
        start, stop = len(self._tokens) - self._num_drafted, min(len(self._tokens), len(tokens))
        num_correct = next((at for at in range(start, stop) if self._tokens[at] != tokens[at]), stop)
        if self._num_drafted:
            # Only the first wrong token counts as a miss: those after it were guesses about another text.
            accepted, observed = num_correct - start, num_correct - start + (num_correct < stop)
            self._accept_rate += (accepted / max(observed, 1) - self._accept_rate) * (1 - ESTIMATE_DECAY**observed)
            change = 1 if accepted == self._num_drafted else -1
            self._length = min(max(self._length + change, 1), self._max_length)
        return num_correct
