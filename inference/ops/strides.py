"""Brings tensors of any strides into the layouts that the kernels read and write."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..system.huge_pages import on_huge_pages


def shape_4d(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the 4-D shape that `rows` uses: padded with ones in front, or with its leading dimensions merged."""
    return (math.prod(shape[:-3]), *(1, 1, 1, *shape)[-3:])


def rows(tensor: Tensor, shape: Sequence[int]) -> tuple[Tensor, int, int, int]:
    """Return `tensor`, broadcast to `shape` and contiguous in its last dimension, and its other three strides."""
    sizes, strides = tensor.shape, tensor.stride()
    if shape and shape[-1] > 1 and (not sizes or sizes[-1] == 1 or strides[-1] != 1):
        return rows(tensor.expand(*sizes[:-1], shape[-1]).contiguous(), shape)
    if len(shape) > 4 and len(sizes) > 3:
        return rows(tensor.expand(*shape[:-3], *sizes[-3:]).flatten(0, -4), shape_4d(shape))
    outer = [0, 0, 0] + [stride if size > 1 else 0 for size, stride in zip(sizes[:-1], strides, strict=False)]
    return tensor, outer[-3], outer[-2], outer[-1]


def new_output(like: Tensor) -> Tensor:
    """Allocate a contiguous tensor with the shape and dtype of `like`, for a kernel to fill."""
    return on_huge_pages(torch.empty_like(like, memory_format=torch.contiguous_format))


def destination(out: Tensor | None, like: Tensor, source: Tensor, *others: Tensor | None) -> Tensor:
    """Return `out` if a kernel can write it while reading `source` and `others`, else a new tensor like `like`."""
    if out is not None and out.is_contiguous():
        in_place = out.data_ptr() == source.data_ptr() and source.is_contiguous()
        if not any(overlap(out, other) for other in (others if in_place else (source, *others)) if other is not None):
            return out
    return new_output(like)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether the address ranges of two tensors overlap."""
    distance = second.data_ptr() - first.data_ptr()
    return distance < _extent(first) if distance >= 0 else -distance < _extent(second)


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
