"""The base of a block's ops, and the check on the activation buffers that they share."""

import torch

from ...runtime.target import Target
from ..base import BaseOp


class PlanOp(BaseOp):
    """Its arguments say what it computes, and its target where. It reads no config."""

    def __init__(self, target: Target) -> None:
        super().__init__(_target=target)


def check_rows(device: torch.device, rows: int, **buffers: tuple[torch.Tensor | None, int]) -> None:
    """Each `name=(tensor, width)` must be contiguous fp32 `[rows, width]` on `device`, or None."""
    for name, (tensor, width) in buffers.items():
        if tensor is None:
            continue
        if tensor.shape != (rows, width) or tensor.dtype != torch.float32 or not tensor.is_contiguous():
            raise ValueError(
                f"{name} must be contiguous float32 {[rows, width]}, not {tensor.dtype} {list(tensor.shape)}"
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the op runs on {device}")
