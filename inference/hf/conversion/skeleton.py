"""A model's modules and buffers, without its matrices. It takes milliseconds at any size."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def without_weights(model_class: Any, config: Any) -> Any:
    """Its matrices are on the meta device."""
    with torch.device("cpu"), _NoWeights():
        return model_class(config)


class _NoWeights(TorchFunctionMode):
    """Matrices start as `torch.empty`, and are then filled in place. Buffers are computed, and stay real."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            return func(*args, **kwargs | {"device": "meta"})
        target, name = args[0] if args else kwargs.get("tensor"), func.__name__
        if isinstance(target, torch.Tensor) and name.endswith("_") and not name.endswith("__") and target.is_meta:
            return target
        return func(*args, **kwargs)
