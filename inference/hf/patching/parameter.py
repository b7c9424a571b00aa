"""Handles: parameters or buffers that hold no memory. Products run on our packed copy, any other read unpacks that
copy, and a write is refused."""

import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from ...runtime.tracing import is_plain_eager, refuse_tracing
from .peft_layers import is_loading_adapter
from .products import FUNCTIONS, OPERATORS, Operand, Rows, aten
from .replacement import InstanceMethod

Source = Callable[[], torch.Tensor]
_SET_DATA, _SET_REQUIRES_GRAD = (getattr(torch.Tensor, name).__set__ for name in ("data", "requires_grad"))
_MEMORY_ACCESSORS = (torch.Tensor.__dlpack__, torch.Tensor.data_ptr, torch.Tensor.storage, torch.Tensor.untyped_storage)
_READ_ONLY = (
    "The weights of a model converted by init_inference cannot be changed, cast or moved. Do that before "
    "init_inference, or pass it dtype= and device=."
)
_NO_MEMORY = "A weight of a model converted by init_inference has no memory of its own to share: use its clone()."
# What a layer does with its gains, biases and tables. None of these returns or changes an argument.
_ARITHMETIC = {torch.layer_norm, torch.rms_norm, torch.Tensor.add, torch.Tensor.mul, torch.Tensor.__radd__}
_EMBEDDING = F.embedding
_ADAPTER_WEIGHT = re.compile(r"\.(modules_to_save|base_layer)\.")
_KEEP_STRIDES = (aten.t, aten.transpose, aten.permute, aten.select, aten.slice, aten.expand, aten.unsqueeze)


class ReadOnlyError(RuntimeError):
    def __init__(self, message: str = _READ_ONLY) -> None:
        super().__init__(message)


class Values:
    """The values behind a handle, computed on demand. They are cached if a forward reads them, since it will do so at
    every call."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._cached: torch.Tensor | None = None

    @property
    def derived(self) -> bool:
        """Whether the values are a view of another handle's."""
        return getattr(self._source, "func", None) is _apply

    def read(self) -> torch.Tensor:
        """Return the values. The caller must not change them or pass them on to the user."""
        if self._cached is not None:
            return self._cached
        with torch.inference_mode(False), torch.no_grad():
            values = self._source()
        if _in_a_forward():
            self._cached = values
        return values


def _in_a_forward() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not torch.nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame is not None


class PackedParameter(torch.Tensor):
    operand: Operand | None = None
    bias_of: Rows | None = None
    """The matrix with which this handle is packed, if it is a bias."""
    _lazy_values: Values
    _device: torch.device
    _is_param: bool

    def __new__(
        cls, values: Values, shape: torch.Size, dtype: torch.dtype, device: torch.device, is_parameter: bool = True
    ) -> Any:
        # To torch's native code it is a meta tensor that only claims `device`. A tensor of that device with no memory
        # would be read through a null pointer, as after `other.data = handle`.
        with torch.inference_mode(False):
            handle: Any = torch.Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=torch.device("meta"), dispatch_device=True
            )
        vars(handle).update(_lazy_values=values, _device=device, _is_param=is_parameter)
        torch._C._set_throw_on_mutable_data_ptr(handle)
        handle._pin = weakref.ref(handle)  # `swap_tensors` bypasses every hook, but refuses a tensor with a weakref.
        return handle

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """torch would ask both of the overrides below, and libraries read this of every parameter."""
        return self._device

    def unpack(self) -> torch.Tensor:
        return self._lazy_values.read().clone(memory_format=torch.contiguous_format)

    def _derive(self, values: Values, like: torch.Tensor, operand: Operand | None = None) -> "PackedParameter":
        handle = PackedParameter(values, like.shape, like.dtype, self._device, self._is_param)
        handle.operand = operand
        return handle

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch's Python functions report whatever now has their name, so a user's wrapper around one would run twice.
        if func is F.embedding:
            func = _EMBEDDING
        elif func is F.layer_norm:
            func = torch.layer_norm
        elif func is F.rms_norm:
            func = torch.rms_norm
        if (rule := FUNCTIONS.get(func)) is not None or func in _ARITHMETIC:
            if is_compiling():
                return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
            if not is_plain_eager():  # Whatever wraps the call sees it first. It then reaches `__torch_dispatch__`.
                refuse_tracing("A model converted by init_inference")
            elif rule is None:
                return func(*map(_read, args), **{name: _read(value) for name, value in (kwargs or {}).items()})
            elif (result := rule(*args, **kwargs) if kwargs else rule(*args)) is not None:
                return result
        if func == _SET_DATA:  # How nn.Module casts and moves. It would relabel without converting.
            if args[1] is args[0] or _same(*args):  # tie_weights pads a head's bias by nothing.
                return None
            raise ReadOnlyError
        if func is torch._has_compatible_shallow_copy_type:  # Or nn.Module would replace the parameter instead.
            return True
        if func in (torch.Tensor.requires_grad_, _SET_REQUIRES_GRAD):
            if args[1] if len(args) > 1 else (kwargs or {}).get("requires_grad", True):
                raise RuntimeError("The weights of a model converted by init_inference cannot be trained.")
        elif func is torch.Tensor.share_memory_:  # Nothing changes it, so a forked child shares it already.
            return args[0]
        elif func in _MEMORY_ACCESSORS:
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
        if func is aten.set_.source_Tensor and args[0] is args[1]:  # As `parametrize` does, for PEFT on experts.
            return args[0]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                tree_map_only(cls, _refuse, written)
        if (rule := OPERATORS.get(func)) is not None:
            with torch.no_grad():
                if (result := rule(*args, **kwargs)) is not None:
                    return result
        if isinstance(base := args[0] if args else None, cls):
            # In inference mode `to` and `reshape` arrive undecomposed, and only sometimes make a view.
            if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            # A view stays packed, or `weight.data[0] = 1` would write to a temporary and seem to work.
            if func.is_view:
                return base._view(func, args[1:], kwargs)
            if func is aten.index.Tensor and base.operand and (experts := base.operand.chosen(args[1])):
                like = torch.empty(len(experts.matrices), *base.shape[1:], dtype=base.dtype, device="meta")
                return base._derive(Values(partial(_apply, func, base._lazy_values, args[1:], kwargs)), like, experts)
        plain_args, plain_kwargs = tree_map_only(cls, _read, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        # A few operators, such as dropout, may return their argument though their schema does not say so.
        return result.clone() if any(result is arg for arg in plain_args if isinstance(arg, torch.Tensor)) else result

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shaped = func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args, **kwargs)
        view = partial(_apply, func, self._lazy_values, args, kwargs)

        def derive(source: Source, like: torch.Tensor) -> PackedParameter:
            operand = self.operand and (self.operand.viewed(func, args) or self.operand.sliced(func, like))
            return self._derive(Values(source), like, operand)

        if isinstance(shaped, torch.Tensor):
            return derive(view, shaped)
        return [derive(partial(view, index), part) for index, part in enumerate(shaped)]

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedParameter":
        clone = self._derive(self._lazy_values, self, self.operand)
        clone.bias_of = self.bias_of
        return clone

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedParameter({list(self.shape)}, dtype={self.dtype}, device={self.device})"


def _read(value: Any) -> Any:
    return value._lazy_values.read() if isinstance(value, PackedParameter) else value


def _apply(func: Any, base: Values, args: Any, kwargs: dict[str, Any], index: int | None = None) -> torch.Tensor:
    """Apply a view or an index to `base`. Most get contiguous values, since every handle claims to be contiguous."""
    values = base.read()
    result = func(values if func.overloadpacket in _KEEP_STRIDES else values.contiguous(), *args, **kwargs)
    return result if index is None else result[index]


def _same(old: torch.Tensor, new: torch.Tensor) -> bool:
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and torch.equal(old, new)


def _refuse(parameter: PackedParameter) -> None:
    raise ReadOnlyError


def _handles(module: torch.nn.Module) -> Iterator[tuple[str, PackedParameter]]:
    for name, tensor in chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    ):
        if isinstance(tensor, PackedParameter):
            yield name, tensor


def unpack_state(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Put ordinary tensors in place of handles, as a state-dict hook. Tied weights stay one tensor."""
    if is_loading_adapter():
        return
    unpacked: dict[int, torch.Tensor] = {}
    for name, handle in _handles(module):
        if prefix + name in state:
            if id(handle) not in unpacked:
                value = state[prefix + name]
                unpacked[id(handle)] = handle.unpack() if isinstance(value, PackedParameter) else value
            state[prefix + name] = unpacked[id(handle)]


def refuse_loading(module: torch.nn.Module, state: dict[str, Any], prefix: str, *details: Any) -> None:
    """Refuse to load into a handle, as a pre-hook of `load_state_dict`, which would otherwise change the ordinary
    parameters before it failed. A layer for which an adapter brings its own weights becomes an ordinary one."""
    loaded = {prefix + name: handle for name, handle in _handles(module) if prefix + name in state}
    if refused := [name for name in loaded if not _ADAPTER_WEIGHT.search(name)]:
        raise ReadOnlyError(f"Cannot load {refused[0]}. {_READ_ONLY}")
    if base_weights := [name for name in loaded if ".base_layer." in name]:
        warnings.warn(
            f"These weights are loaded with the adapter, and are no longer packed: {base_weights}", stacklevel=2
        )
    if loaded:
        replace_parameters(module, {handle: torch.nn.Parameter(handle.unpack(), False) for handle in loaded.values()})


def replace_parameters(model: torch.nn.Module, new: Mapping[Any, Any]) -> None:
    """Replace each parameter that is a key of `new` in every module that holds it, so that tied ones stay tied."""
    for module in model.modules():
        module._parameters.update({name: new[old] for name, old in module._parameters.items() if old in new})


class RefuseCasting(InstanceMethod):
    """Replaces `nn.Module._apply`, which would otherwise cast or move the ordinary parameters before it failed."""

    def __call__(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        handles = (weight for weight in self.module.parameters(recurse) if isinstance(weight, PackedParameter))
        if (handle := next(handles, None)) is not None:
            handle.data = fn(handle)
        return self.stock(fn, recurse)
