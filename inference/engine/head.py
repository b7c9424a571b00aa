"""The LM head and the sampler: inside a step's plan, or on a caller's own hidden states and logits."""

import numpy as np
import torch

from ..batching.step import Step
from ..layers.transformer import Transformer
from ..ops.plan.collectives import all_gather
from ..ops.plan.sample import SETTINGS_SIZE, Records, SampleOp
from ..runtime.transfer import Download, upload
from ..system import huge_pages

MOST_ROWS = 256
"""Of logits, in one step."""


class Head:
    """Its buffers serve the plans of every bucket."""

    def __init__(self, model: Transformer) -> None:
        assert model.head is not None
        self._model, self._sample, device = model, SampleOp(model.target), model.target.device
        with torch.inference_mode(False):
            self.logits = huge_pages.empty((MOST_ROWS, model.logits_size), torch.float32, device)
            self._own_logits = self.logits
            if model.store.ranks.size > 1:
                self._own_logits = huge_pages.empty((MOST_ROWS, model.head.outputs), torch.float32, device)
            self._settings = torch.zeros(MOST_ROWS, SETTINGS_SIZE, dtype=torch.float64, device=device)
            self._picks = torch.zeros(MOST_ROWS, dtype=torch.int64, device=device)
        self._picks_view = self._picks.numpy() if self._picks.is_cpu else None
        self._records: Records = []

    def load(self, records: Records) -> None:
        if records != self._records:
            self._records = []
            upload(torch.from_numpy(np.array(records, np.float64)), self._settings[: len(records)])
            self._records = records

    def pick(self, hidden: torch.Tensor, step: Step, greedy: bool) -> None:
        """For a plan. If `greedy`, only each row's largest logit is sure to be right."""
        model, rows = self._model, min(len(hidden), MOST_ROWS)
        model.linear(hidden[:rows], model.biased_head, self._own_logits[:rows], step=step, greedy=greedy)
        if self._own_logits is not self.logits:
            all_gather(model.store.ranks, step, self._own_logits[:rows], self.logits[:rows])
        model.scale_logits(self.logits[:rows], model.spec.logits, step)
        self._sample(self.logits[:rows], self._settings[:rows], self._picks[:rows], step)

    def picks(self) -> list[int]:
        """The first rank's token for each loaded row; -1 where the logits are not finite."""
        count, ranks = len(self._records), self._model.store.ranks
        if ranks.size > 1:
            ranks.broadcast(self._picks[:count])
        return (self._picks if self._picks_view is None else self._picks_view)[:count].tolist()

    def download(self) -> Download:
        """The same on one rank, without the wait."""
        return Download(self._picks[: len(self._records)])

    def draw(self, logits: torch.Tensor, records: Records) -> list[int]:
        """The same from `[rows, vocabulary]` logits, which it may overwrite. It shares no buffer, so needs no lock."""
        picks = self._sample.draw(logits.to(self._picks.device), records)
        self._model.store.ranks.broadcast(picks)
        return picks.tolist()
