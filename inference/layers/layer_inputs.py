"""Per-layer embeddings, and the small MLP that reads them at the end of each layer. Every rank computes all of both,
since an all-reduce would cost more than splitting them saves."""

import torch

from ..ops.plan.layer_input import LayerInputOp, LayerTable
from ..ops.plan.linear import LinearOp
from ..ops.plan.norm import Norm
from ..ops.plan.residual import ResidualOp
from ..runtime.target import Target
from ..spec import LayerInputMlpSpec, StackSpec
from ..weights.entries import LAYER_TABLE
from ..weights.layout import PANEL
from ..weights.packed import PackedWeight
from ..weights.selection import Selection
from ..weights.store import WeightStore
from .arena import Arena, Buffer
from .op import SublayerOp


class LayerInputs:
    """Projects the token embeddings in two products: one for the layers that a prompt's tokens pass through, and one
    for the layers from `first_late_layer` on, which only the tokens that need logits reach."""

    def __init__(self, stack: StackSpec, first_late_layer: int, store: WeightStore, target: Target) -> None:
        assert stack.layer_inputs is not None
        self._spec = spec = stack.layer_inputs
        self._first_late_layer, self._embeddings = first_late_layer, ("embeddings", stack.hidden_size)
        weight, split = store.matrices["layer_inputs.project"], first_late_layer * spec.width
        self._late_start = split - split % PANEL  # A panel cannot be cut.
        self._early = _rows_of(weight, 0, split) if split else None
        self._late = _rows_of(weight, self._late_start, weight.outputs)
        self.pieces = [(self._late, range(self._late_start, weight.outputs))]
        """The matrices that the projection was cut into, with their rows of it."""
        self.pieces += [(self._early, range(split))] if self._early else []
        self._norm = Norm.stored("layer_inputs.norm", spec.norm, store)
        self._table = store.tensors.get(f"{LAYER_TABLE}.weight")
        self.given: Buffer = "given_layer_inputs", weight.outputs
        """The buffer that stands for the table's scaled rows, for tokens that come as embeddings."""
        self.scratch = [self._embeddings, *(_projected(part) for part in (self._early, self._late) if part)]
        self.scratch += [self.given] * (self._table is not None)
        self._linear, self._residual, self._layer_input = LinearOp(target), ResidualOp(target), LayerInputOp(target)

    def project_early(self, arena: Arena) -> None:
        """Keep a scaled copy of the embeddings in `arena.hidden`, and project it for the early layers."""
        self._residual(arena.step, arena.hidden, None, arena[self._embeddings], None, self._spec.project_scale)
        if self._early is not None:
            self._project(arena, self._early)

    def project_late(self, arena: Arena) -> None:
        """Project the kept embeddings for the late layers. This overwrites the early layers' projections."""
        self._project(arena, self._late)

    def _project(self, arena: Arena, weight: PackedWeight) -> None:
        self._linear(arena[self._embeddings], weight, arena[_projected(weight)], step=arena.step)

    def multiply(self, arena: Arena, layer: int, gate: torch.Tensor) -> None:
        """Multiply `gate` in place by this layer's input."""
        spec, start = self._spec, layer * self._spec.width
        weight, first = (self._early, 0) if layer < self._first_late_layer else (self._late, self._late_start)
        assert weight is not None
        projected, table = arena[_projected(weight)].narrow(1, start - first, spec.width), None
        if self._table is not None:
            values, given = (matrix.narrow(1, start, spec.width) for matrix in (self._table, arena[self.given]))
            table = LayerTable(values, spec.table_scale, given)
        self._layer_input(arena.step, gate, projected, self._norm, table, spec.scale)


class LayerInputMlp(SublayerOp):
    def __init__(
        self, spec: LayerInputMlpSpec, name: str, layer: int, inputs: LayerInputs, store: WeightStore, target: Target
    ) -> None:
        super().__init__()
        self.activation, self.linear, self._layer, self._inputs = spec.mlp.activation, LinearOp(target), layer, inputs
        self.up, self.down = store.matrices[f"{name}.up"], store.matrices[f"{name}.down"]
        self._inner = "inner", self.up.outputs
        self.scratch = [self._inner, *inputs.scratch]

    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        self.linear(x, self.up, arena[self._inner], step=arena.step, norm=norm, activation=self.activation)

    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        self._inputs.multiply(arena, self._layer, arena[self._inner])
        self.linear(arena[self._inner], self.down, out, step=arena.step, residual=residual)


def _rows_of(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    (piece,) = Selection.of(weight, torch.arange(start, stop, device="cpu")).pieces
    return piece


def _projected(weight: PackedWeight) -> Buffer:
    return "projected_layer_inputs", weight.outputs
