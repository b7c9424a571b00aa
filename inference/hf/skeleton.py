"""Builds a skeleton: a model's modules and buffers, without its weights. That takes milliseconds at any size."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..families.family import UnsupportedModel
from ..system import threads

EDIT_ADVICE = "Our kernels follow the config: pass such changes to from_pretrained, so that the modules agree with it."
_BUILD_LOCK = threads.fork_safe_lock()


@contextmanager
def building() -> Iterator[None]:
    """Wrap any code in which transformers builds a model, so that the caller's default dtype and device do not apply.

    This also takes a lock: transformers patches torch and its own classes while it builds, and two threads at once
    would leave the patches in place."""
    with _BUILD_LOCK, torch.device("cpu"), torch.inference_mode(False):
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


def without_weights(model_class: Any, config: Any) -> Any:
    """Build a model whose weights are on the meta device, and whose buffers are computed in fp32. It keeps `config`."""
    for part in filter(None, map(vars(config).get, config.sub_configs)):
        part.dtype = torch.float32  # transformers builds each part of a composite model in its own config's dtype.
    with building(), torch.random.fork_rng(devices=[]), _NoWeights():
        return model_class(config)


def stock_class(module: nn.Module) -> type:
    return next(cls for cls in type(module).__mro__ if cls.__module__.startswith(("torch.", "transformers.")))


def rebuild_from_config(model: Any) -> nn.Module:
    """Build the model that transformers makes from `model`'s current config, without weights."""
    config = copy.deepcopy(model.config)
    config._attn_implementation, config.pad_token_id = "eager", 0  # A pad token may lie past the table.
    try:
        return without_weights(stock_class(model), config)
    except Exception as error:  # Each family checks its config in its own way.
        raise UnsupportedModel(
            f"transformers cannot build a model from this config ({error}). {EDIT_ADVICE}"
        ) from error


class _NoWeights(TorchFunctionMode):
    """Puts weights on the meta device: they start as `torch.empty`, and are then filled in place. Buffers are computed,
    and stay real."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            return func(*args, **kwargs | {"device": "meta"})
        target, name = args[0] if args else kwargs.get("tensor"), func.__name__
        if isinstance(target, torch.Tensor) and name.endswith("_") and not name.endswith("__") and target.is_meta:
            return target
        return func(*args, **kwargs)
