"""CUDA graphs of plans, and the order of work when several streams share an engine."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch

from .plan import Plan

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process.
in_capture = ContextVar("in_capture", default=False)
"""Whether this thread is capturing a graph, in which case nothing that it queues is run."""
# torch's allocators may keep pointing at a graph whose capture failed, so it is kept alive.
_failed_graphs: list[torch.cuda.CUDAGraph] = []
_StreamAndPool = tuple[torch.cuda.Stream, Any]
"""A stream and a memory pool. Freed memory serves only the stream that it was allocated on."""


def between_captures(device: torch.device) -> AbstractContextManager[object]:
    """Return a context for drawing from a GPU's random generator, which torch refuses while any thread captures."""
    return _capture_lock if device.type == "cuda" else nullcontext()


def draw_seed(device: torch.device) -> int:
    with between_captures(device):
        seed = torch.randint(1 << 62, (), device=device)
    return int(seed)


class Graphs:
    """The CUDA graphs of plans that never run at the same time, and so share one memory pool for their temporaries."""

    def __init__(self, device: torch.device, on_all_ranks: Callable[[bool], object] = bool) -> None:
        self._device, self._on_all_ranks = device, on_all_ranks
        self.captured: dict[tuple[Plan, int], torch.cuda.CUDAGraph | None] = {}
        """The graph of each plan and row count, or None for one that has run but has not been captured."""
        self._stream_and_pool: _StreamAndPool | None = None
        self._failed = False

    def run(self, plan: Plan, rows: int) -> None:
        """Run `plan` eagerly the first time, which loads its kernels, and as one graph launch from then on."""
        key = plan, 0 if plan.native else rows
        if key in self.captured and self.captured[key] is None and not self._failed:
            self.captured[key] = self._try_capture(plan)
        graph = self.captured.get(key)
        (plan if graph is None else graph.replay)()
        self.captured.setdefault(key)

    def clear(self) -> None:
        self.captured, self._stream_and_pool = {}, None  # torch refuses a pool whose graphs have all gone.

    def _try_capture(self, plan: Plan) -> torch.cuda.CUDAGraph | None:
        graph, cause = None, "it failed on another rank"
        token = in_capture.set(True)
        try:
            stream_and_pool = self._stream_and_pool or _new_stream_and_pool(self._device)
            graph = _capture(plan, self._device, *stream_and_pool)
            self._stream_and_pool = stream_and_pool
        except RuntimeError as error:
            cause = str(error)
        finally:
            in_capture.reset(token)
        if self._on_all_ranks(graph is not None):  # NCCL needs a collective to be in a graph on all ranks, or on none.
            return graph
        self._failed = True
        warnings.warn(f"A CUDA graph could not be captured, so steps without one will be slower: {cause}", stacklevel=2)
        return None


def _new_stream_and_pool(device: torch.device) -> _StreamAndPool:
    # torch hands out streams from a pool. Others seldom use the high-priority ones, whose work would be captured too.
    return torch.cuda.Stream(device, priority=-1), torch.cuda.graph_pool_handle()


def _capture(plan: Plan, device: torch.device, stream: torch.cuda.Stream, pool: Any) -> torch.cuda.CUDAGraph:
    """Capture `plan` without running it. Unlike `torch.cuda.graph`, this neither syncs nor empties the allocator."""
    with (
        _capture_lock,
        # A capture in inference mode would leave the generator with state that later ones outside it cannot update.
        torch.inference_mode(False),
        torch.no_grad(),
        torch.cuda.device(device),
        nullcontext() if plan.native else _private_cublas_workspace(),
        torch.cuda.stream(stream),
    ):
        graph = torch.cuda.CUDAGraph()
        # "relaxed" lets other threads, and the garbage collector in this one, go on using CUDA.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            plan()
        finally:
            _end_capture(graph, device, pool)
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """End a capture, and repair torch's state if that fails.

    If CUDA has invalidated the capture, torch raises before it tells its allocator and its random generator of the end.
    Every later draw would then fail, until another capture had succeeded.
    """
    try:
        graph.capture_end()
    except RuntimeError:
        _failed_graphs.append(graph)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with suppress(RuntimeError):
            dummy, dummy_graph = torch.empty(1, device=device), torch.cuda.CUDAGraph()
            dummy_graph.capture_begin(capture_error_mode="relaxed")
            dummy.zero_()
            dummy_graph.capture_end()
        raise


@contextmanager
def _private_cublas_workspace() -> Iterator[None]:
    """Make a capture take cuBLAS's workspace from the graph's own pool, as torch.compile does.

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
        """Make the current stream wait for the last one that used the buffers. The host does not wait."""
        if self._device.type == "cuda":
            current = torch.cuda.current_stream(self._device)
            if self._last is not None and self._last != current:
                current.wait_stream(self._last)
            self._last = current

    def finish(self) -> None:
        """Wait before the buffers are freed, since the allocator tracks only the stream that allocated them."""
        if self._last is not None:
            self._last.synchronize()
