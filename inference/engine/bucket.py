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
        self.plans: dict[object, Callable[[], None]] = {}
        self._sampling: Sampling | None = None
        self._greedy = False
        """Only the largest logit matters, and the head can make use of that."""
        device = model.target.device
        with torch.inference_mode(False):
            self.arena = model.new_arena(capacity)
            self.inputs, self.outputs = model.inputs(self.arena), model.outputs(self.arena)
            self._settings = torch.zeros(SETTINGS_SIZE, dtype=torch.float64, device=device)
            self._uniform = torch.zeros(capacity, dtype=torch.float64, device=device)
            self.picks = torch.zeros(capacity, dtype=torch.int64, device=device)
        self._picks_view = self.picks.numpy() if self.picks.is_cpu else None

    def body(self) -> None:
        """From the step's tokens to the hidden states in `outputs`."""
        self._replay("body", lambda: self._model(self.arena))

    def prefill(self) -> None:
        """From the step's tokens to their cache, and the last block's input in `arena.hidden`."""
        self._replay("prefill", lambda: self._model.prefill(self.arena))

    def finish(self) -> None:
        """From there to the hidden states in `outputs`."""
        self._replay("finish", lambda: self._model.finish(self.arena), graphed=False)

    def pick(self) -> None:
        """From the hidden states in `outputs` to `picks`."""
        logits = self._logits
        self._replay(("pick", self._greedy), lambda: self._pick(logits), graphed=False)

    def decode(self) -> None:
        """From the step's tokens to `picks`."""
        logits = self._logits

        def step() -> None:
            self._model(self.arena)
            self._pick(logits)

        self._replay(("decode", self._greedy), step)

    def prepare_draw(self, sampling: Sampling) -> None:
        """Sets the sampler up for the loaded step, with random numbers from torch's generator."""
        if self._sampling != sampling:
            self._sampling = None
            self._settings.copy_(sampling.tensor())
            self._sampling = sampling
            self._greedy = self.picks.is_cpu and sampling.temperature == 0 and not sampling.banned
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

    def _replay(self, name: object, body: Callable[[], None], graphed: bool = True) -> None:
        """A plan serves only caches of the dtype that it was recorded with."""
        key = name, self.arena.step.cache.dtype
        if key not in self.plans:
            plan = Plan(body)
            graphed = graphed and self.picks.is_cuda and self._use_graphs and plan.capturable
            self.plans[key] = Graphed(plan, self.picks.device) if graphed else plan
        self.plans[key]()

    def _pick(self, logits: torch.Tensor) -> None:
        self._model.linear(self.outputs, self._model.head, logits, step=self.arena.step, greedy=self._greedy)
        self._model.scale_logits(logits, self._model.spec.logits, self.arena.step)
        self._sample(self.arena.step, logits, self._settings, self._uniform, self.picks)
