"""One transformer block: its sublayers in order, each with its norms and its residual connection."""

from dataclasses import dataclass

from torch import nn

from ..ops.plan.norm import Norm, NormOp
from ..runtime.target import Target
from ..spec import AttentionSpec, NormSpec, StackSpec
from ..weights.entries import sublayer_name
from ..weights.store import WeightStore
from .arena import Arena
from .attention import Attention
from .mlp import Mlp


def stored_norm(name: str, spec: NormSpec | None, store: WeightStore) -> Norm | None:
    return None if spec is None else Norm(spec.kind, *store.gain_and_shift(name, spec), spec.epsilon)


def norm_op(name: str, spec: NormSpec | None, store: WeightStore, target: Target) -> NormOp | None:
    norm = stored_norm(name, spec, store)
    return None if norm is None else NormOp(target, norm)


@dataclass(frozen=True)
class _Sublayer:
    op: Attention | Mlp
    pre_norm: Norm | None
    post_norm: NormOp | None
    reads_block_input: bool


class Block(nn.Module):
    def __init__(self, stack: StackSpec, layer: int, store: WeightStore, target: Target) -> None:
        super().__init__()
        self.attention = Attention(stack.attentions[layer], layer, stack.ropes, store, target)
        self.sublayers = []
        for spec in stack.layers[layer]:
            name = sublayer_name(layer, spec.op)
            op = self.attention if isinstance(spec.op, AttentionSpec) else Mlp(spec.op, layer, store, target)
            pre_norm = stored_norm(f"{name}.pre_norm", spec.pre_norm, store)
            post_norm = norm_op(f"{name}.post_norm", spec.post_norm, store, target)
            self.sublayers.append(_Sublayer(op, pre_norm, post_norm, spec.reads_block_input))

    def forward(self, arena: Arena) -> None:
        """Updates `arena.hidden`. Only the last sublayer writes there, so all of them can read the block's input."""
        x = arena.hidden
        for sublayer in self.sublayers:
            out = arena.hidden if sublayer is self.sublayers[-1] else arena.middle
            sublayer.op(arena, arena.hidden if sublayer.reads_block_input else x, sublayer.pre_norm, x, out)
            if sublayer.post_norm is not None:
                sublayer.post_norm(arena.step, out)
            x = out

    def write_cache(self, arena: Arena) -> None:
        """No more of the block than its keys and values need."""
        self.attention.project(arena, arena.hidden, self.sublayers[0].pre_norm)
