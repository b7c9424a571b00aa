"""A size bucket: an arena for up to a power of two of tokens, and the plans recorded over it when first needed."""

from collections.abc import Callable

import torch

from ..cached import cached_property
from ..layers.transformer import Transformer
from ..ops.plan.sample import SETTINGS_SIZE, SampleOp, Sampling
from ..runtime import huge_pages
from ..runtime.graph import Graphed
from ..runtime.plan import Plan
from ..runtime.step import Integers


class Bucket:
    def __init__(self, model: Transformer, sample: SampleOp, capacity: int, use_graphs: bool) -> None:
        self._model, self._sample, self._use_graphs = model, sample, use_graphs
        self._sampling: Sampling | None = None
        device = model.target.device
        with torch.inference_mode(False):
            self.arena = model.new_arena(capacity)
            self.inputs, self.outputs = model.inputs(self.arena), model.outputs(self.arena)
            self._settings = torch.zeros(SETTINGS_SIZE, dtype=torch.float64, device=device)
            self._uniform = torch.zeros(capacity, dtype=torch.float64, device=device)
            self.picks = torch.zeros(capacity, dtype=torch.int64, device=device)
        self._picks_view = self.picks.numpy() if self.picks.is_cpu else None

    @cached_property
    def body(self) -> Callable[[], None]:
        """From the step's tokens to the hidden states in `outputs`."""
        return self._graphed(Plan(lambda: self._model(self.arena)))

    @cached_property
    def prefill(self) -> Callable[[], None]:
        """From the step's tokens to their cache, and the last block's input in `arena.hidden`."""
        return self._graphed(Plan(lambda: self._model.prefill(self.arena)))

    @cached_property
    def finish(self) -> Plan:
        """From there to the hidden states in `outputs`."""
        return Plan(lambda: self._model.finish(self.arena))

    @cached_property
    def pick(self) -> Plan:
        """From the hidden states in `outputs` to `picks`."""
        logits = self._logits
        return Plan(lambda: self._pick(logits))

    @cached_property
    def decode(self) -> Callable[[], None]:
        """From the step's tokens to `picks`."""
        logits = self._logits

        def step() -> None:
            self._model(self.arena)
            self._pick(logits)

        return self._graphed(Plan(step))

    def prepare_draw(self, sampling: Sampling) -> None:
        """Sets the sampler up for the loaded step, with random numbers from torch's generator."""
        if self._sampling != sampling:
            self._sampling = None
            self._settings.copy_(sampling.tensor())
            self._sampling = sampling
        if sampling.temperature > 0:
            self._uniform[: self.arena.step.count].uniform_()

    def draw(self, logits: torch.Tensor) -> None:
        """From the caller's own logits to `picks`."""
        self._logits[: len(logits)] = logits
        self._sample(self.arena.step, self._logits, self._settings, self._uniform, self.picks)

    def read_picks(self) -> Integers:
        """On the host, and valid until the next draw."""
        return self.picks.numpy(force=True) if self._picks_view is None else self._picks_view

    @cached_property
    def _logits(self) -> torch.Tensor:
        assert self._model.head is not None
        with torch.inference_mode(False):
            return huge_pages.empty((self.arena.capacity, self._model.head.outputs), torch.float32, self.picks.device)

    def _graphed(self, plan: Plan) -> Callable[[], None]:
        wanted = self.picks.is_cuda and self._use_graphs
        return Graphed(plan, self.picks.device) if wanted and plan.capturable else plan

    def _pick(self, logits: torch.Tensor) -> None:
        self._model.linear(self.outputs, self._model.head, logits, step=self.arena.step)
        self._model.scale_logits(logits, self._model.spec.logits, self.arena.step)
        self._sample(self.arena.step, logits, self._settings, self._uniform, self.picks)
