"""Records a sequence of ops once and replays it: runs of native calls, with Python callables between them."""

from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .backend import Backend

GRAPH_ROWS = 512
"""On CUDA, steps of up to this many tokens run as graphs. Longer ones keep the GPU busy while Python launches."""

Scratch = MutableMapping[tuple[int, torch.dtype], torch.Tensor]

# Python handles Ctrl-C only between segments. This many multiply-adds take two cores about a tenth of a second.
_MAX_SEGMENT_WORK = 1 << 33

_recording: ContextVar["Plan | None"] = ContextVar("recording", default=None)


@dataclass
class _Segment:
    """Native calls that replay as one, and the tensors that they point into."""

    backend: Backend
    device: torch.device
    calls: Any
    tensors: list[torch.Tensor] = field(default_factory=list)
    work: int = 0

    def __call__(self) -> None:
        self.backend.run(self.calls, self.device)


class _OnlyViews(TorchDispatchMode):
    """Rejects all torch ops but views while recording: outside `submit_python` they would run once and not replay."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise RuntimeError(f"{func} ran while a plan was recorded; pass it to submit_python so that it replays")
        return func(*args, **(kwargs or {}))


class Plan:
    def __init__(self, body: Callable[[], None], scratch: Scratch | None = None) -> None:
        """Call `body`, and record the ops that it submits without running them.

        Plans that never run at the same time may share their `scratch`.
        """
        self.segments: list[Callable[[], object]] = []
        self.capturable = True
        """Whether replays with one `Step.rounded_count` queue the same work, which is what a CUDA graph repeats."""
        self.scratch: Scratch = {} if scratch is None else scratch
        token = _recording.set(self)
        try:
            with _OnlyViews():
                body()
        finally:
            _recording.reset(token)

    @property
    def native(self) -> bool:
        """Whether only our own kernels run."""
        return all(isinstance(segment, _Segment) for segment in self.segments)

    def __call__(self) -> None:
        for segment in self.segments:
            segment()

    def repeat(self, flag_address: int) -> None:
        """Replay a `native` plan on the CPU, in one call, until its kernels clear the int64 at this address."""
        segments = cast(list[_Segment], self.segments)
        backend, calls = segments[0].backend, (segment.calls for segment in segments)
        backend.launch(backend.module.repeat, segments[0].device, None, flag_address, *calls)


def bind(backend: Backend, kernel: str, fields: dict[str, Any]) -> Any:
    """Bind `kernel` to its params. Tensors are passed as addresses, so the caller must keep them alive."""
    addresses = {name: value.data_ptr() for name, value in fields.items() if isinstance(value, torch.Tensor)}
    return getattr(backend.module, kernel)(**fields | addresses)


def submit_native(
    backend: Backend, device: torch.device, kernel: str, fields: dict[str, Any], work: int | None
) -> None:
    """Bind `kernel` to its params, and run or record it."""
    call, plan = bind(backend, kernel, fields), _recording.get()
    if plan is None:
        backend.run(call, device, work)
        return
    last = plan.segments[-1] if plan.segments else None
    if isinstance(last, _Segment) and last.backend is backend and last.work < _MAX_SEGMENT_WORK:
        last.calls.extend(call)
    else:
        plan.segments.append(last := _Segment(backend, device, call))
    last.tensors += [value for value in fields.values() if isinstance(value, torch.Tensor)]
    last.work += work or 0


def submit_python(function: Callable[[], object], *, capturable: bool = False) -> None:
    """Run `function` now, or at this point in every replay of the plan being recorded.

    A `capturable` function never waits for the device, and on the host reads only the step's `rounded_count`.
    """
    plan = _recording.get()
    if plan is None:
        function()
    else:
        plan.segments.append(function)
        plan.capturable &= capturable


def scratch(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a kernel's workspace, initially zero. Calls in a plan that ask for the same size and dtype share it."""
    plan = _recording.get()
    if plan is None:
        return torch.zeros(size, dtype=dtype, device=device)
    if (memory := plan.scratch.get((size, dtype))) is None:
        with torch._C._DisableTorchDispatch():
            memory = plan.scratch[size, dtype] = torch.zeros(size, dtype=dtype, device=device)
    return memory
