"""A parameter that holds no memory: it unpacks our copy when it is read, and refuses to be changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Source = Callable[[], torch.Tensor]
_SET_DATA, _SET_REQUIRES_GRAD = (getattr(torch.Tensor, name).__set__ for name in ("data", "requires_grad"))
_READ_ONLY = (
    "The weights of a model converted by init_inference cannot be changed, cast or moved. Do that before "
    "init_inference, or pass it dtype= and device=."
)


class PackedParameter(torch.Tensor):
    source: Source
    _is_param = True

    def __new__(cls, source: Source, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
        parameter: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        parameter.source = source
        return parameter

    def unpack(self) -> torch.Tensor:
        return self.source().to(self.dtype).contiguous()

    def _viewed(self, source: Source, shape: torch.Size) -> "PackedParameter":
        return PackedParameter(source, shape, self.dtype, self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA:  # How nn.Module casts and moves. It would relabel without converting.
            if args[1] is args[0] or _same(*args):  # tie_weights pads a head's bias by nothing.
                return None
            raise RuntimeError(_READ_ONLY)
        if func in (torch.Tensor.requires_grad_, _SET_REQUIRES_GRAD):
            if args[1] if len(args) > 1 else (kwargs or {}).get("requires_grad", True):
                raise RuntimeError("The weights of a model converted by init_inference cannot be trained.")
        elif func in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__reduce_ex__):
            args = (args[0].unpack(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                tree_map_only(cls, _refuse, written)
        if func.is_view and isinstance(base := args[0], cls):
            # A view stays packed, or `weight.data[0] = 1` would write to a temporary and seem to work.
            shaped = func(torch.empty(base.shape, dtype=base.dtype, device="meta"), *args[1:], **kwargs)
            if isinstance(shaped, torch.Tensor) and shaped.dtype == base.dtype:
                return base._viewed(lambda: func(base.unpack(), *args[1:], **kwargs), shaped.shape)
        plain_args, plain_kwargs = tree_map_only(cls, cls.unpack, (args, kwargs))
        return func(*plain_args, **plain_kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedParameter":
        return self._viewed(self.source, self.shape)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedParameter({list(self.shape)}, dtype={self.dtype}, device={self.device})"


def _same(old: torch.Tensor, new: torch.Tensor) -> bool:
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and torch.equal(old, new)


def _refuse(parameter: PackedParameter) -> None:
    raise RuntimeError(_READ_ONLY)


def unpack_state(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state-dict hook: gives ordinary tensors, with tied weights still one tensor."""
    unpacked: dict[int, torch.Tensor] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if isinstance(parameter, PackedParameter) and prefix + name in state:
            if id(parameter) not in unpacked:
                value = state[prefix + name]
                unpacked[id(parameter)] = parameter.unpack() if isinstance(value, PackedParameter) else value
            state[prefix + name] = unpacked[id(parameter)]


def refuse_loading(module: torch.nn.Module, state: dict[str, Any], prefix: str, *details: Any) -> None:
    """A hook for `load_state_dict`, which would change the parameters that are not packed before it failed."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if isinstance(parameter, PackedParameter) and prefix + name in state:
            raise RuntimeError(f"Cannot load {prefix + name}. {_READ_ONLY}")
