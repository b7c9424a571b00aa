"""The feed-forward half of a block, with its inner width split over the ranks."""

from dataclasses import dataclass

import torch
from torch import nn

from ..ops.plan.linear import LinearOp
from .arena import Arena
from .sharding import SummedProjection, check_shape, share, take_rows
from .storage import Affine, Storage


@dataclass(frozen=True)
class MlpWeights:
    up: Affine
    """If the MLP is gated: the gate's rows, then the rows that they multiply."""
    down: Affine
    norm: Affine | None = None


class Mlp(nn.Module):
    def __init__(self, storage: Storage, weights: MlpWeights) -> None:
        super().__init__()
        config = storage.config
        width = config.intermediate_size
        bases = (0, width) if config.gated_mlp else (0,)
        check_shape("MLP input", weights.up, width * len(bases), config.hidden_size)
        check_shape("MLP output", weights.down, config.hidden_size, width)
        own = share(width, storage.ranks)
        rows = [(base + own.start, base + own.stop) for base in bases]
        self.activation = config.activation
        self.norm = storage.norm(weights.norm)
        self.up = storage.matrix(take_rows(weights.up, rows), gated=config.gated_mlp)
        self.down = SummedProjection(storage, weights.down, own.start, own.stop)
        self.linear = LinearOp(config)

    def forward(self, arena: Arena, x: torch.Tensor, residual: torch.Tensor, out: torch.Tensor) -> None:
        self.linear(x, self.up, arena.inner, step=arena.step, norm=self.norm, activation=self.activation)
        self.down(arena.step, arena.inner, residual, out)
