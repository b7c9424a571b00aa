"""The check on the activation buffers that the ops of a block share."""

import torch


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
