"""Defers concatenating experts' weights. Checkpoints store each expert's matrices separately, and transformers joins
them as it loads, which would copy nearly the whole model. Under `LazyJoinMode`, the pieces stay in their mapped files
until they are packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .lazy import LazyMatrix

aten = torch.ops.aten


class Joined(Tensor):
    """A lazy `[experts, rows, columns]` tensor with no storage. An operator gets a copy of one expert, or of all."""

    experts: Sequence[Sequence[Tensor]]
    """For each expert, the matrices whose rows it concatenates."""
    transposed: bool
    """Whether the tensor is `[experts, columns, rows]` instead, as gpt-oss's are."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, experts: Sequence[Sequence[Tensor]], transposed: bool = False) -> Any:
        first = experts[0]
        shape = len(experts), *(sum(map(len, first)), first[0].shape[1])[:: -1 if transposed else 1]
        joined: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=first[0].dtype, device=first[0].device)
        joined.experts, joined.transposed = experts, transposed
        return joined

    def materialize(self) -> Tensor:
        values = torch.cat(pieces(self)).unflatten(0, (len(self), -1))
        return values.mT.contiguous() if self.transposed else values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default):
            return cls(args[0].experts, args[0].transposed)
        if func is aten.select.int and args[1] == 0:
            expert = torch.cat(args[0].experts[args[2]])
            return expert.T if args[0].transposed else expert
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{func} would change experts that are still in their files: use init_inference")
        args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)


def pieces(weight: Tensor) -> list[Tensor]:
    """Return the tensors that hold `weight`'s values, in order."""
    return [piece for expert in weight.experts for piece in expert] if isinstance(weight, Joined) else [weight]


def is_plain(weight: Any) -> bool:
    """Return whether `weight` is a floating parameter with no custom arithmetic, such as a quantizer would add."""
    return type(weight) in (torch.nn.Parameter, Joined, LazyMatrix) and weight.is_floating_point()


def _kind(tensor: Tensor) -> type:
    return Tensor if isinstance(tensor, LazyMatrix) else type(tensor)


class LazyJoinMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.stack, torch.cat) and len(args) == 1:
            kinds = {(_kind(tensor), tensor.shape, tensor.dtype, tensor.device.type) for tensor in args[0]}
            if len(kinds) == 1:
                kind, shape, _, device = kinds.pop()
                if (func, kwargs, kind, len(shape), device) == (torch.stack, {"dim": 0}, Tensor, 2, "cpu"):
                    return Joined([[tensor] for tensor in args[0]])
                if (func, kwargs, kind) == (torch.cat, {"dim": 1}, Joined):
                    by_expert = zip(*(tensor.experts for tensor in args[0]), strict=True)
                    return Joined([[piece for part in parts for piece in part] for parts in by_expert])
        return func(*args, **kwargs)
