"""One transformer block: pre-norm, parallel or post-norm."""

from dataclasses import replace

import torch
from torch import nn

from ..ops import LayerNormOp, RMSNormOp
from ..runtime.step import Step
from .arena import Arena
from .attention import Attention, AttentionWeights
from .mlp import Mlp, MlpWeights
from .storage import Affine, Storage


class LoneNorm(nn.Module):
    """An in-place norm whose result joins the residual stream, so that no product can take it as a prologue."""

    def __init__(self, storage: Storage, weights: Affine | None) -> None:
        super().__init__()
        self.norm = storage.norm(weights)
        self.op = (LayerNormOp if storage.config.norm_type == "layer_norm" else RMSNormOp)(storage.config)

    def forward(self, step: Step, x: torch.Tensor) -> None:
        if self.norm is not None:
            self.op._in_step(step, x, self.norm.gain, self.norm.shift, self.norm.epsilon, x)


class Block(nn.Module):
    def __init__(self, storage: Storage, attention: AttentionWeights, mlp: MlpWeights, layer: int) -> None:
        super().__init__()
        before = storage.config.pre_layer_norm
        self.parallel = storage.config.parallel_residual
        self.attention = Attention(storage, attention if before else replace(attention, norm=None), layer)
        self.after_attention = LoneNorm(storage, None if before else attention.norm)
        self.mlp = Mlp(storage, mlp if before else replace(mlp, norm=None))
        self.after_mlp = LoneNorm(storage, None if before else mlp.norm)

    def forward(self, arena: Arena) -> None:
        """Updates `arena.hidden`."""
        self.attention(arena, arena.hidden, residual=arena.hidden, out=arena.middle)
        self.after_attention(arena.step, arena.middle)
        self.mlp(arena, arena.hidden if self.parallel else arena.middle, residual=arena.middle, out=arena.hidden)
        self.after_mlp(arena.step, arena.hidden)
