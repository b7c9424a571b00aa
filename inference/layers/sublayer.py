"""A sublayer: one op with its norms and its residual connection."""

import torch

from ..cache.layout import ModelStates
from ..ops.plan.norm import Norm, NormOp
from ..ops.plan.residual import ResidualOp
from ..runtime.target import Target
from ..spec import (
    AttentionSpec,
    ConformerConvSpec,
    CrossAttentionSpec,
    LatentAttentionSpec,
    LayerInputMlpSpec,
    MlpSpec,
    NormSpec,
    ScanSpec,
    ShortConvSpec,
    StackSpec,
)
from ..weights.entries import sublayer_names
from ..weights.store import WeightStore
from .arena import Arena
from .attention import Attention, CrossAttention
from .conformer import ConformerConv
from .conv import ShortConv
from .latent_attention import LatentAttention
from .layer_inputs import LayerInputMlp, LayerInputs
from .mlp import Mlp
from .moe import Moe
from .op import SublayerOp
from .scan import Scan


def stored_norm(name: str, spec: NormSpec | None, store: WeightStore) -> Norm | None:
    return None if spec is None else Norm.stored(name, spec, store)


def norm_op(name: str, spec: NormSpec | None, store: WeightStore, target: Target) -> NormOp | None:
    norm = stored_norm(name, spec, store)
    return None if norm is None else NormOp(target, norm)


class Sublayer:
    """A layer's input and output are in `arena.hidden`. Between its sublayers the residual stream is in
    `arena.middle`, so that all of them can read the layer's input."""

    def __init__(
        self,
        stack: StackSpec,
        layer: int,
        index: int,
        states: ModelStates,
        store: WeightStore,
        target: Target,
        layer_inputs: LayerInputs | None,
    ) -> None:
        """Build sublayer `index` of this layer, and register its op's state in `states`."""
        spec, name = stack.layers[layer][index], sublayer_names(layer, stack.layers[layer])[index]
        self.spec, self.begins_layer, self._ends_layer = spec, index == 0, index == len(stack.layers[layer]) - 1
        self.op: SublayerOp
        if isinstance(spec.op, LatentAttentionSpec):
            self.op = LatentAttention(spec.op, name, layer, states, store, target, stack.ropes)
        elif isinstance(spec.op, AttentionSpec):
            self.op = Attention(spec.op, name, layer, states, store, target, stack.ropes)
        elif isinstance(spec.op, CrossAttentionSpec):
            self.op = CrossAttention(spec.op, name, layer, states, store, target)
        elif isinstance(spec.op, ShortConvSpec):
            self.op = ShortConv(spec.op, name, layer, states, store, target)
        elif isinstance(spec.op, ConformerConvSpec):
            self.op = ConformerConv(spec.op, name, store, target)
        elif isinstance(spec.op, LayerInputMlpSpec):
            assert layer_inputs is not None
            self.op = LayerInputMlp(spec.op, name, layer, layer_inputs, store, target)
        elif isinstance(spec.op, ScanSpec):
            self.op = Scan(spec.op, name, layer, states, store, target)
        elif isinstance(spec.op, MlpSpec):
            self.op = Mlp(spec.op, name, store, target)
        else:
            self.op = Moe(spec.op, name, store, target)
        self._pre_norm = stored_norm(f"{name}.pre_norm", spec.pre_norm, store)
        self._residual_norm = NormOp(target, self._pre_norm) if self._pre_norm and spec.norms_residual else None
        self._out_norm = stored_norm(f"{name}.out_norm", spec.out_norm, store)
        self._post_norm = norm_op(f"{name}.post_norm", spec.post_norm, store, target)
        self._output_scale = store.tensors[f"{name}.output_scale.weight"].item() if spec.output_scale else 1.0
        self._residual = ResidualOp(target) if spec.out_norm or spec.scale != 1 or spec.output_scale else None

    def begin(self, arena: Arena) -> None:
        """Run the first half of the op, which updates its state."""
        x, norm = self._input(arena), self._pre_norm
        if self._residual_norm is not None:
            self._residual_norm(arena.step, x)
            norm = None
        self.op.begin(arena, arena.hidden if self.spec.reads_block_input else x, norm)

    def end(self, arena: Arena) -> None:
        """Run the second half of the op, and add its result to the residual stream."""
        x, out = self._input(arena), arena.hidden if self._ends_layer else arena.middle
        if self._residual is None:
            self.op.end(arena, x, out)
        else:
            self.op.end(arena, None, arena.branch)
            self._residual(arena.step, arena.branch, x, out, self._out_norm, self.spec.scale, self._output_scale)
        if self._post_norm is not None:
            self._post_norm(arena.step, out)

    def _input(self, arena: Arena) -> torch.Tensor:
        return arena.hidden if self.begins_layer else arena.middle
