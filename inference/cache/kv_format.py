"""How a slot of the KV cache holds one key or value: as floats, or as int8 codes and then the bytes of their scale."""

import torch
from torch import Tensor

_SCALE_BYTES = 4


def slot_size(head_size: int, dtype: torch.dtype) -> int:
    return head_size if dtype.is_floating_point else head_size + _SCALE_BYTES


def head_size(slots: Tensor) -> int:
    return slots.shape[-1] - slot_size(0, slots.dtype)


def encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert floating values, or slots of another dtype, to slots of this dtype."""
    if values.dtype == dtype:
        return values
    if dtype.is_floating_point:
        return decode(values).to(dtype)
    values = values.float()
    scales = values.abs().amax(-1, keepdim=True) / 127
    codes = (values / scales).nan_to_num_(0, 0, 0).round_().to(dtype)
    return torch.cat([codes, scales.contiguous().view(dtype)], -1)


def decode(slots: Tensor) -> Tensor:
    """Floats stay as they are, and int8 becomes fp32."""
    if slots.is_floating_point():
        return slots
    scales = slots[..., -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return slots[..., :-_SCALE_BYTES] * scales
