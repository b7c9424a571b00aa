"""Argument checks. They read only shapes, dtypes and devices, so they never wait for a device, and they trace."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def tensor(name: str, value: Any, reference: Tensor | None = None) -> None:
    """Check that `value` is a dense tensor, on the same device as `reference`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if reference is not None and value.device != reference.device:
        raise ValueError(f"{name} is on the device {value.device}, but the input is on {reference.device}")


def activations(name: str, value: Any, dimensions: str = "") -> None:
    """Check that `value` is a tensor with a dtype that the kernels take. `dimensions` has one letter per dimension."""
    tensor(name, value)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} has the dtype {value.dtype}: use float32, float16 or bfloat16")
    if dimensions and value.ndim != len(dimensions):
        raise ValueError(f"{name} must have the shape [{', '.join(dimensions)}], not {list(value.shape)}")


def floating(name: str, value: Any, reference: Tensor) -> None:
    tensor(name, value, reference)
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating dtype, not {value.dtype}")


def integral(name: str, value: Any, reference: Tensor) -> None:
    tensor(name, value, reference)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, not {value.dtype}")


def matches(name: str, value: Any, like: Tensor) -> None:
    """Check that `value` is a tensor with the device, dtype and shape of `like`."""
    tensor(name, value, like)
    if value.dtype != like.dtype:
        raise TypeError(f"{name} must have the input's dtype, {like.dtype}, not {value.dtype}")
    if value.shape != like.shape:
        raise ValueError(f"{name} must have the input's shape, {list(like.shape)}, not {list(value.shape)}")


def writable(name: str, value: Tensor) -> None:
    if not value.is_contiguous():
        for size, stride in zip(value.shape, value.stride(), strict=True):
            if size > 1 and stride == 0:
                raise ValueError(f"{name} is expanded, so its elements share memory and cannot be written: clone it")


def broadcasts(name: str, value: Tensor, to: Tensor) -> None:
    pairs = zip(value.shape[::-1], to.shape[::-1], strict=False)
    if value.ndim > to.ndim or any(size != wanted and size != 1 for size, wanted in pairs):
        raise ValueError(f"{name} has the shape {list(value.shape)}, which does not broadcast to {list(to.shape)}")


def number(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, Real)):  # The abstract class comes last because it is slow.
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def finite(name: str, value: Any, minimum: float = -3.4e38, maximum: float = 3.4e38) -> float:
    """Return `value` as a float, checking that it is in `[minimum, maximum]`: by default, the range of fp32."""
    result = number(name, value)
    if not minimum <= result <= maximum:
        raise ValueError(f"{name} must lie in [{minimum:g}, {maximum:g}], not {value}")
    return result


def integer(name: str, value: Any, minimum: int = 0) -> Any:
    """Return `value`, checking that it is an integer of at least `minimum`. In a trace it may be a `SymInt`."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)
