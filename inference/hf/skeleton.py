"""A model's modules and buffers, without its matrices. It takes milliseconds at any size."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..families.family import UnsupportedModel
from ..system import threads

EDITED = "Our kernels follow the config: pass such changes to from_pretrained, so that the modules agree with it."
_BUILDING = threads.fork_safe_lock()


@contextmanager
def building() -> Iterator[None]:
    """Around whatever has transformers build a model, so that the caller's defaults do not shape it. transformers
    patches torch and its own classes meanwhile, and two threads at once would leave the patches in place."""
    with _BUILDING, torch.device("cpu"), torch.inference_mode(False):
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


def without_weights(model_class: Any, config: Any) -> Any:
    """Its matrices are on the meta device."""
    with building(), torch.random.fork_rng(devices=[]), _NoWeights():
        return model_class(config)


def stock_class(module: nn.Module) -> type:
    return next(each for each in type(module).__mro__ if each.__module__.startswith(("torch.", "transformers.")))


def rebuilt(model: Any) -> nn.Module:
    """What transformers makes of the model's config now, without weights."""
    config = copy.deepcopy(model.config)
    config._attn_implementation, config.pad_token_id = "eager", 0  # A pad token may lie past the table.
    try:
        return without_weights(stock_class(model), config)
    except Exception as error:  # Each family checks its config in its own way.
        raise UnsupportedModel(f"transformers cannot build a model from this config ({error}). {EDITED}") from error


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
