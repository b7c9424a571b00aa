"""A size bucket: an arena for up to a power of two of tokens, and the plans recorded over it when first needed."""

from collections.abc import Callable

import torch

from ..layers.transformer import Transformer
from ..runtime.graph import Graphs
from ..runtime.plan import Plan, Scratch, submit_python
from .head import Head


class Bucket:
    def __init__(self, model: Transformer, capacity: int, scratch: Scratch, graphs: Graphs | None) -> None:
        self._model, self._scratch, self._graphs = model, scratch, graphs
        self.plans: dict[object, Plan] = {}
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

        self._replay(("finish", greedy), rest)

    def _replay(self, name: object, body: Callable[[], None]) -> None:
        """A plan serves only steps of the kind, and caches of the dtype, that it was recorded with."""
        step = self.arena.step
        key = name, step.cache.dtype, step.only_decodes
        plan = self.plans.get(key) or self.plans.setdefault(key, Plan(body, self._scratch))
        if self._graphs is not None and plan.capturable:
            self._graphs.run(plan, step.rounded_count)
        else:
            plan()
