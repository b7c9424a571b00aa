"""Drafts with a model's multi-token prediction (MTP) head. A guess costs a pass through its layer and the LM head."""

import time

from ..cache.mtp import MtpCache
from .draft_costs import MAX_DRAFT_ROWS
from .learned_drafter import Drafts, LearnedDrafter, Passes, score
from .mtp_passes import guess_tokens
from .request import DraftToken, Sequence
from .runner import Runner


class MtpDrafter(LearnedDrafter):
    max_depth = 4  # The head is trained to guess one token, and each further one is less likely.

    def __init__(self, runner: Runner, head: Runner) -> None:
        model, self._head = runner.model, head
        lm_head_share = (model.head.nbytes if model.head else 0) / model.store.nbytes
        super().__init__(runner, 1 / len(model.stack.layers) + lm_head_share)

    def _can_guess(self, sequence: Sequence) -> bool:
        return sequence.cache.mtp.reaches(len(sequence.tokens) - 1)

    def _guess(self, passes: Passes) -> tuple[Drafts, int]:
        sequences, depth, started = passes.sequences, passes.depth, time.perf_counter()
        if guess_tokens(self._head, sequences, depth) <= MAX_DRAFT_ROWS:  # Catching up on more is not the usual cost.
            self._runner.draft_costs.record_pass(len(sequences), (time.perf_counter() - started) / depth)
        probs = {sequence: self._acceptance(sequence).probs(depth) for sequence in sequences}
        return {seq: list(map(DraftToken, seq.cache.mtp.guess, probs[seq])) for seq in sequences}, depth

    def _take_hits(self, sequence: Sequence) -> list[bool]:
        cache = sequence.cache.mtp
        if hits := score(cache.guess, sequence.tokens[cache.guess_start :]) if cache.guess else []:
            cache.guess = []
        return hits

    def _forget(self, sequence: Sequence) -> None:
        sequence.cache.mtp = MtpCache()
