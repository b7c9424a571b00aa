"""The base of a block's ops, and the check on the activation buffers that they share."""

import torch

from ...runtime.target import Target
from ..base import BaseOp


class PlanOp(BaseOp):
    """An op that reads no config: its arguments say what to compute, and its target says where."""

    def __init__(self, target: Target) -> None:
        super().__init__(_target=target)

    def has_cpu_kernel(self, device: torch.device) -> bool:
        return self._backend(device) == "cpu"


def check_rows(device: torch.device, rows: int, **buffers: tuple[torch.Tensor | None, int]) -> None:
    """Check that each `name=(tensor, width)` is None, or is contiguous fp32 `[rows, width]` on `device`."""
    for name, (tensor, width) in buffers.items():
        if tensor is None:
            continue
        if tensor.shape != (rows, width) or tensor.dtype != torch.float32 or not tensor.is_contiguous():
            raise ValueError(
                f"{name} must be contiguous float32 {[rows, width]}, not {tensor.dtype} {list(tensor.shape)}"
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the op runs on {device}")
