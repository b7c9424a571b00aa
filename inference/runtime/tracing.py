"""Detects tracers and transforms. Native kernels work on addresses, so anything that follows torch ops misses them."""

import torch
from torch._C import _TorchDispatchModeKey
from torch.autograd import forward_ad

_TRACERS = (_TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.FUNCTIONAL)
_BEFORE_DISPATCH, _has_key = torch._C.DispatchKey.PreDispatch, torch._C._dispatch_tls_is_dispatch_key_included
_is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_functorch_level = torch._C._functorch.peek_interpreter_stack


def refuse_tracing(what: str) -> None:
    """Raise under a tracer, which would record our results as constants, or as memory that nothing fills."""
    if torch.compiler.is_dynamo_compiling():
        return  # Dynamo falls back to Python for what it cannot follow.
    if _is_tracing() or ((_dispatch_modes() or _has_key(_BEFORE_DISPATCH)) and _in_tracing_mode()):
        raise RuntimeError(f"{what} cannot be traced or exported: trace the stock model")


def is_plain_eager() -> bool:
    """Return whether no tracer, dispatch mode or transform is active, as a quick test before the full checks."""
    return not (transform() or _dispatch_modes() or _is_tracing() or _has_key(_BEFORE_DISPATCH))


def transform() -> str | None:
    """Return the name of the active transform that wraps or extends this call's tensors, or None."""
    active = _functorch_level() is not None or forward_ad._current_level >= 0
    return "torch.func or forward-mode gradients" if active else None


def _in_tracing_mode() -> bool:
    before_dispatch = torch._ops._get_dispatch_mode_pre_dispatch(_TorchDispatchModeKey.PROXY)
    return before_dispatch is not None or any(map(torch._C._get_dispatch_mode, _TRACERS))
