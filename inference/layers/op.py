"""What a block needs of the op in each of its sublayers."""

from abc import ABC, abstractmethod

import torch
from torch import nn

from ..ops.plan.norm import Norm
from .arena import Arena, Buffer


class SublayerOp(nn.Module, ABC):
    """An op runs in two halves, and only the first writes its state. A prompt needs nothing but the states, so its
    tokens stop after the first half of the last op that has one."""

    scratch: list[Buffer]
    """The buffers that it needs of the arena."""

    @abstractmethod
    def begin(self, arena: Arena, x: torch.Tensor, norm: Norm | None) -> None:
        """Project `norm(x)` into the op's buffers, and update its state."""

    @abstractmethod
    def end(self, arena: Arena, residual: torch.Tensor | None, out: torch.Tensor) -> None:
        """Compute the op's result from its buffers, and write that plus `residual` to `out`."""
