"""A size bucket: an arena for up to a power of two of tokens, and the plans recorded over it when first needed."""

from collections.abc import Callable

import torch

from ..batching.adapters import RowAdapters, digests
from ..batching.step import Step
from ..cache.view import CacheView
from ..layers.transformer import Transformer
from ..ops.plan.draft_loop import DraftLoopOp
from ..runtime.abi import Table
from ..runtime.graph import Graphs
from ..runtime.plan import Plan, Scratch, submit_python
from .sampler import Sampler


class Bucket:
    def __init__(self, model: Transformer, capacity: int, scratch: Scratch, graphs: Graphs | None) -> None:
        self._model, self._scratch, self._graphs = model, scratch, graphs
        self.plans: dict[object, Plan] = {}
        self._between_layers: list[Callable[[], None]] = []
        with torch.inference_mode(False):
            self.arena = model.new_arena(capacity)
            self.inputs, self.outputs = model.inputs(self.arena), model.outputs(self.arena)

    def forward(self) -> None:
        """Run the step's tokens through the stack, and leave their hidden states in `outputs`."""
        self._replay("forward", lambda: self._model(self.arena))

    def write_encoder_keys(self, states: torch.Tensor, table: Table, view: CacheView, adapters: RowAdapters) -> None:
        """Project an encoder's output, and write the keys and values to the rows and slots that `table` names."""
        assert self.arena.cross_step is not None
        self._model.store.ranks.agree("input", table.tobytes(), digests(adapters))
        self.arena.cross_step.load(table, view)
        self.arena.cross_step.adapters.load((adapters, table["row"]))
        self.arena.hidden[: len(table)] = states
        self._replay("encoder keys", lambda: self._model.write_encoder_keys(self.arena), self.arena.cross_step)

    def decode(self, sampler: Sampler) -> None:
        """Run the step's tokens through the stack, and sample after each."""

        def body() -> None:
            self._model(self.arena)
            sampler.record(self.outputs, self.arena.step)

        self._replay(("decode", sampler.plan_key), body)

    def draft(self, sampler: Sampler, loop: DraftLoopOp) -> None:
        """Decode again and again, each time from the tokens just sampled, until `loop` ends."""

        def body() -> None:
            self._model(self.arena)
            sampler.record(self.outputs, self.arena.step)
            loop(self.arena.step, sampler.batch)

        self._plan(("draft", sampler.plan_key), body, self.arena.step).repeat(loop.state.ctypes.data)

    def prefill(self, between_layers: Callable[[], None] | None = None) -> None:
        """Run the step's tokens until their states are cached. `between_layers` may end the run by raising."""
        if between_layers is None:
            return self._replay("prefill", lambda: self._model.prefill(self.arena))
        callbacks = self._between_layers

        def pause(hidden: torch.Tensor) -> None:
            submit_python(lambda: callbacks[0]())

        callbacks[:] = [between_layers]
        try:
            self._replay("prefill with pauses", lambda: self._model.prefill(self.arena, pause))
        finally:
            callbacks.clear()

    def finish(self, sampler: Sampler) -> None:
        """After `prefill`, run the rest of the stack on the tokens that the step still has, and sample after each."""

        def body() -> None:
            self._model.finish(self.arena)
            sampler.record(self.outputs, self.arena.step)

        self._replay(("finish", sampler.plan_key), body)

    def _plan(self, name: object, body: Callable[[], None], step: Step) -> Plan:
        """A plan serves only steps of the kind, and caches of the dtype, that it was recorded with."""
        key = name, step.cache.dtype, step.only_decodes, step.adapters.plan_key, self.arena.plan_key
        return self.plans.get(key) or self.plans.setdefault(key, Plan(body, self._scratch))

    def _replay(self, name: object, body: Callable[[], None], step: Step | None = None) -> None:
        step = step or self.arena.step
        plan = self._plan(name, body, step)
        if self._graphs is not None and plan.capturable:
            self._graphs.run(plan, step.rounded_count)
        else:
            plan()
