"""Chooses how each call of a public op runs: in torch, straight in a kernel, or as a `torch.library` operator."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .. import env
from ..runtime import backend
from . import checks
from .base import BaseOp

Caller = BaseOp | type[BaseOp] | None
"""Selects the flags for a call: an op uses its own, a class uses the current ones, and None means the torch path."""

_LIBRARY = torch.library.Library("fused_inference", "DEF")


class Function:
    """One function of tensors, registered as `torch.ops.fused_inference.<name>`.

    `check`, `reference` and `fake` take the schema's arguments. `native` takes the op and a destination or None before
    them, and may leave the destination unused. Results are contiguous. A schema with no result changes its input.
    """

    def __init__(
        self,
        op_class: type[BaseOp],
        schema: str,
        check: Callable[..., None],
        reference: Callable[..., Any],
        native: Callable[..., Any],
        fake: Callable[..., Any] = lambda x, *_: x.new_empty(x.shape),
    ) -> None:
        self._op_class, self._check, self._reference, self._native = op_class, check, reference, native
        name = _LIBRARY.define(schema)
        self.operator = getattr(torch.ops.fused_inference, name).default
        _LIBRARY.impl(name, self._below_autograd, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._at_autograd, "Autograd")
        torch.library.register_fake(self.operator, fake, lib=_LIBRARY)

    def __call__(self, caller: Caller, *args: Any, out: Tensor | None = None) -> Any:
        self._check(*args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if out is not None:
            checks.matches("out", out, args[0])
            checks.writable("out", out)
            tensors.append(out)
        if caller is None or _needs_autograd(tensors):
            result = self._reference(*args)
        elif _needs_dispatcher(tensors):
            fallback = _falls_back(caller) if isinstance(caller, type) else caller.fallback
            result = self._reference(*args) if fallback else self.operator(*args)
        else:  # The dispatcher would cost more than a small kernel does.
            result = self._run(_current_op(caller) if isinstance(caller, type) else caller, out, args)
        return result if out is None or result is out else out.copy_(result)

    def _run(self, op: BaseOp, out: Tensor | None, args: tuple[Any, ...]) -> Any:
        if op._backend(args[0].device) == "torch":
            return self._reference(*args)
        result = self._native(op, out, *args)
        if result is out:  # Autograd cannot tell when a kernel overwrites a tensor that it has saved.
            torch.autograd.graph.increment_version(args[0] if out is None else out)
        return result

    def _at_autograd(self, *args: Any) -> Any:
        if _needs_autograd([arg for arg in args if isinstance(arg, Tensor)]):
            return self._reference(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return self.operator(*args)

    def _below_autograd(self, *args: Any) -> Any:
        self._check(*args)
        return self._run(_current_op(self._op_class), None, args)


def where_supported(caller: Caller, x: Any) -> Caller:
    """Return `caller`, or None (the torch path) if `x` is on a device with no kernels."""
    return caller if isinstance(x, Tensor) and backend.kind(x.device) is not None else None


def _needs_autograd(tensors: list[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _needs_dispatcher(tensors: list[Tensor]) -> bool:
    """Return whether a tracer must see the call, or a tensor may not be backed by plain memory."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        return True
    return any(type(tensor) not in (Tensor, nn.Parameter) or tensor.is_neg() for tensor in tensors)


def _current_op(op_class: type[BaseOp]) -> BaseOp:
    """Return an op that was built with the current environment flags."""
    return _cached_op(op_class, env.read())  # type: ignore[arg-type]  # mypy takes a Module class to be unhashable.


@cache
def _cached_op(op_class: type[BaseOp], flags: env.Flags) -> BaseOp:
    return op_class()


def _falls_back(op_class: type[BaseOp]) -> bool:
    return _current_op(op_class).fallback


# This is all that torch.compiler.assume_constant_result does, without the seconds that importing the compiler takes.
_falls_back._dynamo_marked_constant = True  # type: ignore[attr-defined]
