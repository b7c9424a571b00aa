"""The end of a draft model's pass on the CPU, which sets up the next pass without returning to Python."""

from collections.abc import Sequence

import numpy as np
import torch

from ...batching.step import Step
from ...runtime.abi import DRAFT_LOOP, DRAFT_SEQUENCE, MAX_DRAFT_DEPTH
from ...runtime.target import Target
from .base import PlanOp
from .sample_batch import SampleBatch


class DraftLoopOp(PlanOp):
    """It owns the loop's state, whose fields params/draft.h describes. It has no torch path: where any op runs on
    torch, the caller loads each pass."""

    name = "sample"

    def __init__(self, target: Target, max_sequences: int, rotary_dims: Sequence[int]) -> None:
        super().__init__(target)
        self.state, self.sequences = np.zeros(1, DRAFT_LOOP), np.zeros(max_sequences, DRAFT_SEQUENCE)
        self.cos_sin = [np.zeros(((MAX_DRAFT_DEPTH - 1) * max_sequences, dim), np.float32) for dim in rotary_dims]
        """For each rotary embedding, the rows of the second pass, then those of the third, and so on."""
        self._state, self._sequences = (torch.from_numpy(part.view(np.uint8)) for part in (self.state, self.sequences))
        self._cos_sin = list(map(torch.from_numpy, self.cos_sin))

    def forward(self, step: Step, samples: SampleBatch) -> None:
        launch = torch.float32, samples.device, 0
        fields = {"loop": self._state, "sequences": self._sequences, "step": step.header, "tokens": step.tokens}
        fields |= {"token_ids": samples.token_ids, "logprobs": samples.logprobs, "settings": samples.settings}
        self._launch("feed_back", *launch, **fields, links=step.state_links if len(step.state_links) else None)
        for table, cos_sin in zip(self._cos_sin, step.cos_sin, strict=True):
            self._launch("next_rotation", *launch, loop=self._state, width=table.shape[1], table=table, cos_sin=cos_sin)
