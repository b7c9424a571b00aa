"""A parameter or buffer that holds no memory: it unpacks our copy when it is read, and refuses to be changed."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Source = Callable[[], torch.Tensor]
_SET_DATA, _SET_REQUIRES_GRAD = (getattr(torch.Tensor, name).__set__ for name in ("data", "requires_grad"))
_TO_MEMORY = (torch.Tensor.__dlpack__, torch.Tensor.data_ptr, torch.Tensor.storage, torch.Tensor.untyped_storage)
_READ_ONLY = (
    "The weights of a model converted by init_inference cannot be changed, cast or moved. Do that before "
    "init_inference, or pass it dtype= and device=."
)
_NO_MEMORY = "A weight of a model converted by init_inference has no memory of its own to share: use its clone()."


class PackedParameter(torch.Tensor):
    source: Source
    _device: torch.device
    _is_param: bool

    def __new__(
        cls, source: Source, shape: torch.Size, dtype: torch.dtype, device: torch.device, is_parameter: bool = True
    ) -> Any:
        # To torch's native code it is a meta tensor that only claims `device`. A tensor of that device with no memory
        # would be read through a null pointer, as after `other.data = handle`.
        with torch.inference_mode(False):
            handle: Any = torch.Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=torch.device("meta"), dispatch_device=True
            )
        vars(handle).update(source=source, _device=device, _is_param=is_parameter)
        torch._C._set_throw_on_mutable_data_ptr(handle)
        handle._pin = weakref.ref(handle)  # `swap_tensors` goes round every hook, but refuses a tensor that has one.
        return handle

    def unpack(self) -> torch.Tensor:
        return self.source().to(self.dtype).contiguous()

    def _viewed(self, source: Source, like: torch.Tensor) -> "PackedParameter":
        return PackedParameter(source, like.shape, like.dtype, self.device, self._is_param)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA:  # How nn.Module casts and moves. It would relabel without converting.
            if args[1] is args[0] or _same(*args):  # tie_weights pads a head's bias by nothing.
                return None
            raise RuntimeError(_READ_ONLY)
        if func is torch._has_compatible_shallow_copy_type:  # Or nn.Module would replace the parameter instead.
            return True
        if func in (torch.Tensor.requires_grad_, _SET_REQUIRES_GRAD):
            if args[1] if len(args) > 1 else (kwargs or {}).get("requires_grad", True):
                raise RuntimeError("The weights of a model converted by init_inference cannot be trained.")
        elif func is torch.Tensor.share_memory_:  # Nothing changes it, so a forked child shares it already.
            return args[0]
        elif func in _TO_MEMORY:
            raise RuntimeError(_NO_MEMORY)
        elif func in (torch.Tensor.numpy, torch.Tensor.__array__):
            array = func(args[0].unpack(), *args[1:], **(kwargs or {}))
            array.flags.writeable = False
            return array
        elif func in (torch.Tensor.tolist, torch.Tensor.__reduce_ex__):
            args = (args[0].unpack(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0]._device
        if func is torch.ops.aten._has_compatible_shallow_copy_type.default:  # `other.data = handle` asks this.
            return False
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                tree_map_only(cls, _refuse, written)
        if func.is_view and isinstance(base := args[0], cls):
            # In inference mode `to` and `reshape` arrive whole, and only sometimes make a view.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            # A view stays packed, or `weight.data[0] = 1` would write to a temporary and seem to work.
            shaped = func(torch.empty(base.shape, dtype=base.dtype, device="meta"), *args[1:], **kwargs)

            def view(index: int | None = None) -> torch.Tensor:
                whole = func(base.unpack(), *args[1:], **kwargs)
                return whole if index is None else whole[index]

            if isinstance(shaped, torch.Tensor):
                return base._viewed(view, shaped)
            return [base._viewed(partial(view, index), part) for index, part in enumerate(shaped)]
        plain_args, plain_kwargs = tree_map_only(cls, cls.unpack, (args, kwargs))
        return func(*plain_args, **plain_kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedParameter":
        return self._viewed(self.source, self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedParameter({list(self.shape)}, dtype={self.dtype}, device={self.device})"


def _same(old: torch.Tensor, new: torch.Tensor) -> bool:
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and torch.equal(old, new)


def _refuse(parameter: PackedParameter) -> None:
    raise RuntimeError(_READ_ONLY)


def _handles(module: torch.nn.Module) -> Iterator[tuple[str, PackedParameter]]:
    for name, each in chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    ):
        if isinstance(each, PackedParameter):
            yield name, each


def unpack_state(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state-dict hook: gives ordinary tensors, with tied weights still one tensor."""
    unpacked: dict[int, torch.Tensor] = {}
    for name, handle in _handles(module):
        if prefix + name in state:
            if id(handle) not in unpacked:
                value = state[prefix + name]
                unpacked[id(handle)] = handle.unpack() if isinstance(value, PackedParameter) else value
            state[prefix + name] = unpacked[id(handle)]


def refuse_loading(module: torch.nn.Module, state: dict[str, Any], prefix: str, *details: Any) -> None:
    """A hook for `load_state_dict`, which would change the parameters that are not packed before it failed."""
    for name, _ in _handles(module):
        if prefix + name in state:
            raise RuntimeError(f"Cannot load {prefix + name}. {_READ_ONLY}")
