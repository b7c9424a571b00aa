"""Attention weights that say why they have no gradient. Attribution methods ask for one."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_ASKING = (torch.Tensor.retain_grad, torch.Tensor.register_hook, torch.autograd.grad)


class _Untracked(torch.Tensor):
    """Whatever is computed from it is an ordinary tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ASKING:
            raise RuntimeError(
                "A model converted by init_inference keeps no gradient for its attentions. Pass inputs_embeds that "
                "require one, which runs the stock forward, or use the stock model."
            )
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, lambda each: each.as_subclass(torch.Tensor), (args, kwargs or {}))
            return func(*args, **kwargs)


def untracked(weights: torch.Tensor) -> torch.Tensor:
    return weights.as_subclass(_Untracked) if torch.is_grad_enabled() else weights
