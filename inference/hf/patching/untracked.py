"""Attention weights that raise a clear error when their gradient is requested, as attribution methods do."""

from typing import Any

import torch

_GRADIENT_FUNCTIONS = (torch.Tensor.retain_grad, torch.Tensor.register_hook, torch.autograd.grad)
_COPY_FUNCTIONS = (
    torch.Tensor.__deepcopy__,
    torch.Tensor.__reduce_ex__,
    torch.Tensor.__repr__,
)  # These keep the class.


class _Untracked(torch.Tensor):
    """A tensor that refuses requests for its gradient. Whatever is computed from it is an ordinary tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _GRADIENT_FUNCTIONS:
            raise RuntimeError(
                "A model converted by init_inference keeps no gradient for its attentions. Pass inputs_embeds that "
                "require one, which runs the stock forward, or use the stock model."
            )
        with torch._C.DisableTorchFunctionSubclass():
            if func in _COPY_FUNCTIONS:
                args = (args[0].as_subclass(torch.Tensor), *args[1:])
            return func(*args, **(kwargs or {}))


def untracked(weights: torch.Tensor) -> torch.Tensor:
    return weights.as_subclass(_Untracked) if torch.is_grad_enabled() else weights
