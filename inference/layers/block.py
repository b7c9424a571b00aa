"""One transformer block: its sublayers in order, each with its norms and its residual connection."""

import torch
from torch import nn

from ..ops.plan.norm import Norm, NormOp
from ..ops.plan.residual import ResidualOp
from ..runtime.target import Target
from ..spec import CrossAttentionSpec, MlpSpec, MoeSpec, NormSpec, StackSpec, Sublayer
from ..weights.entries import sublayer_name
from ..weights.store import WeightStore
from .arena import Arena
from .attention import Attention, CrossAttention
from .mlp import Mlp
from .moe import Moe

_Op = Attention | CrossAttention | Mlp | Moe


def stored_norm(name: str, spec: NormSpec | None, store: WeightStore) -> Norm | None:
    return None if spec is None else Norm(spec.kind, *store.gain_and_shift(name, spec), spec.epsilon)


def norm_op(name: str, spec: NormSpec | None, store: WeightStore, target: Target) -> NormOp | None:
    norm = stored_norm(name, spec, store)
    return None if norm is None else NormOp(target, norm)


class _Sublayer:
    def __init__(self, spec: Sublayer, op: _Op, name: str, store: WeightStore, target: Target) -> None:
        self.spec, self.op = spec, op
        self.pre_norm = stored_norm(f"{name}.pre_norm", spec.pre_norm, store)
        self._norm_first = NormOp(target, self.pre_norm) if self.pre_norm and spec.norms_residual else None
        self._out_norm = stored_norm(f"{name}.out_norm", spec.out_norm, store)
        self._post_norm = norm_op(f"{name}.post_norm", spec.post_norm, store, target)
        self._residual = ResidualOp(target) if spec.out_norm or spec.scale != 1 else None

    def __call__(self, arena: Arena, x: torch.Tensor, out: torch.Tensor) -> None:
        source, norm = arena.hidden if self.spec.reads_block_input else x, self.pre_norm
        if self._norm_first is not None:
            self._norm_first(arena.step, x)
            norm = None
        if self._residual is None:
            self.op(arena, source, norm, x, out)
        else:
            self.op(arena, source, norm, None, arena.branch)
            self._residual(arena.step, arena.branch, x, out, self._out_norm, self.spec.scale)
        if self._post_norm is not None:
            self._post_norm(arena.step, out)


class Block(nn.Module):
    def __init__(self, stack: StackSpec, layer: int, store: WeightStore, target: Target) -> None:
        super().__init__()
        self.attention = Attention(stack.attentions[layer], layer, stack.ropes, store, target)
        self.cross_attention: CrossAttention | None = None
        self.sublayers = []
        for spec in stack.layers[layer]:
            op: _Op = self.attention
            if isinstance(spec.op, CrossAttentionSpec):
                op = self.cross_attention = CrossAttention(spec.op, stack.attentions[layer], layer, store, target)
            elif isinstance(spec.op, MlpSpec):
                op = Mlp(spec.op, layer, store, target)
            elif isinstance(spec.op, MoeSpec):
                op = Moe(spec.op, layer, store, target)
            self.sublayers.append(_Sublayer(spec, op, sublayer_name(layer, spec.op), store, target))

    def forward(self, arena: Arena) -> None:
        """Updates `arena.hidden`. Only the last sublayer writes there, so all of them can read the block's input."""
        x = arena.hidden
        for sublayer in self.sublayers:
            out = arena.hidden if sublayer is self.sublayers[-1] else arena.middle
            sublayer(arena, x, out)
            x = out

    def write_cache(self, arena: Arena) -> None:
        """No more of the block than its keys and values need."""
        self.attention.project(arena, arena.hidden, self.sublayers[0].pre_norm)
