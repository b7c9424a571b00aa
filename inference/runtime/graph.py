"""CUDA graphs of plans, and the order of work when several streams share an engine."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from .plan import Plan

_capturing = threading.Lock()  # torch allows one capture at a time in a process.


class Graphed:
    """Runs a plan as it is the first time, which loads its kernels, and from the second time as one graph launch."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self._warm:
            self._plan()
            self._warm = True
            return
        if self._graph is None:
            self._graph = _capture(self._plan, self._device)
        self._graph.replay()


def _capture(plan: Plan, device: torch.device) -> torch.cuda.CUDAGraph:
    """Runs nothing, so unlike `torch.cuda.graph` it need not wait for the device or empty the allocator."""
    # torch lends streams from a pool. Callers seldom draw on the urgent ones, whose work would be captured too.
    stream = torch.cuda.Stream(device, priority=-1)
    with (
        _capturing,
        # A capture in inference mode would leave the generator with state that later ones outside it cannot update.
        torch.inference_mode(False),
        torch.no_grad(),
        torch.cuda.device(device),
        nullcontext() if plan.native else _own_cublas_workspace(),
        torch.cuda.stream(stream),
    ):
        graph = torch.cuda.CUDAGraph()
        # "relaxed" lets other threads, and the garbage collector in this one, go on using CUDA.
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            plan()
        finally:
            graph.capture_end()
    return graph


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Makes a capture take cuBLAS's workspace from the graph's own pool, as torch.compile does.

    A graph keeps only the address. torch's cached workspace is shared by all graphs captured on one stream, and is
    freed when one of them is destroyed or torch.compile records one.
    """
    torch.cuda.current_blas_handle()  # cuBLAS cannot start up inside a capture.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class StreamOrder:
    """Keeps streams from using the same buffers at once. The caller holds the lock on those buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: torch.cuda.Stream | None = None

    def enqueue(self) -> None:
        """Queues the current stream behind the last one that was here. The host does not wait."""
        if self._device.type == "cuda":
            current = torch.cuda.current_stream(self._device)
            if self._last is not None and self._last != current:
                current.wait_stream(self._last)
            self._last = current

    def finish(self) -> None:
        """Waits before the buffers are freed: the allocator knows only of the stream that made them."""
        if self._last is not None:
            self._last.synchronize()
