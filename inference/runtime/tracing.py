"""Native kernels work on addresses, so whatever follows torch's operators would miss them."""

import torch
from torch._C import _TorchDispatchModeKey
from torch.autograd import forward_ad

_TRACERS = (_TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.FUNCTIONAL)


def refuse_tracing(what: str) -> None:
    """A trace would keep our results as constants, or as memory that nothing fills."""
    if torch.compiler.is_dynamo_compiling():
        return  # It leaves to Python what it cannot follow.
    any_mode = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    if torch._C._is_tracing() or (any_mode and _in_tracing_mode()):
        raise RuntimeError(f"{what} cannot be traced or exported: trace the stock model")


def transform() -> str | None:
    """Names what wraps or extends the tensors of this call, if anything does."""
    active = torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0
    return "torch.func or forward-mode gradients" if active else None


def _in_tracing_mode() -> bool:
    before_dispatch = torch._ops._get_dispatch_mode_pre_dispatch(_TorchDispatchModeKey.PROXY)
    return before_dispatch is not None or any(map(torch._C._get_dispatch_mode, _TRACERS))
