"""A size bucket: an arena for up to a power of two of tokens, and the plans recorded over it when first needed."""

from collections.abc import Callable

import torch

from ..layers.transformer import Transformer
from ..runtime.graph import Graphed
from ..runtime.plan import Plan, submit_python
from .head import Head


class Bucket:
    def __init__(self, model: Transformer, capacity: int, use_graphs: bool) -> None:
        self._model, self._device = model, model.target.device
        self._use_graphs = use_graphs and self._device.type == "cuda"
        self.plans: dict[object, Callable[[], None]] = {}
        self._between_blocks: list[Callable[[], None]] = []
        with torch.inference_mode(False):
            self.arena = model.new_arena(capacity)
            self.inputs, self.outputs = model.inputs(self.arena), model.outputs(self.arena)

    def body(self) -> None:
        """From the step's tokens to the hidden states in `outputs`."""
        self._replay("body", lambda: self._model(self.arena))

    def write_encoder_keys(self) -> None:
        self._replay("encoder's keys", lambda: self._model.write_encoder_keys(self.arena))

    def decode(self, head: Head, greedy: bool) -> None:
        """From the step's tokens to a pick for each."""

        def whole() -> None:
            self._model(self.arena)
            head.pick(self.outputs, self.arena.step, greedy)

        self._replay(("decode", greedy), whole)

    def prefill(self, between_blocks: Callable[[], None] | None = None) -> None:
        """From the step's tokens to their cache, and the last block's input. `between_blocks` may end it by raising."""
        if between_blocks is None:
            return self._replay("prefill", lambda: self._model.prefill(self.arena))
        current = self._between_blocks

        def pause(hidden: torch.Tensor) -> None:
            submit_python(lambda: current[0]())

        current[:] = [between_blocks]
        try:
            self._replay("prefill with pauses", lambda: self._model.prefill(self.arena, pause))
        finally:
            current.clear()

    def finish(self, head: Head, greedy: bool) -> None:
        """From there to a pick for each token that the step still has."""

        def rest() -> None:
            self._model.finish(self.arena)
            head.pick(self.outputs, self.arena.step, greedy)

        self._replay(("finish", greedy), rest, graphed=False)

    def _replay(self, name: object, body: Callable[[], None], graphed: bool = True) -> None:
        """A plan serves only caches of the dtype that it was recorded with."""
        key = name, self.arena.step.cache.dtype
        if key not in self.plans:
            plan = Plan(body)
            self.plans[key] = Graphed(plan, self._device) if graphed and self._use_graphs and plan.capturable else plan
        self.plans[key]()
