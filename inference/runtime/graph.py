"""CUDA graphs of plans, and the order of work when several streams share an engine."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch

from .plan import Plan

_capturing = threading.Lock()  # torch allows one capture at a time in a process.
in_capture = ContextVar("in_capture", default=False)
"""If so, nothing that this thread queues is run."""
_broken: list[torch.cuda.CUDAGraph] = []  # torch's allocators may go on pointing at a graph whose capture broke off.
_Place = tuple[torch.cuda.Stream, Any]
"""A stream and a memory pool. Freed memory serves only the stream that it was allocated on."""


def between_captures(device: torch.device) -> AbstractContextManager[object]:
    """Around a draw from a GPU's generator, which torch refuses while any thread captures."""
    return _capturing if device.type == "cuda" else nullcontext()


def draw_seed(device: torch.device) -> int:
    with between_captures(device):
        seed = torch.randint(1 << 62, (), device=device)
    return int(seed)


class Graphs:
    """Those of plans that never run at the same time, and so share the memory of their temporaries."""

    def __init__(self, device: torch.device, on_all_ranks: Callable[[bool], object] = bool) -> None:
        self._device, self._on_all_ranks = device, on_all_ranks
        self.captured: dict[tuple[Plan, int], torch.cuda.CUDAGraph | None] = {}
        """By the plan and its rows. None after the first run."""
        self._place: _Place | None = None
        self._failed = False

    def run(self, plan: Plan, rows: int) -> None:
        """As it is the first time, which loads its kernels, and from the second time as one graph launch."""
        key = plan, 0 if plan.native else rows
        if key in self.captured and self.captured[key] is None and not self._failed:
            self.captured[key] = self._try_capture(plan)
        graph = self.captured.get(key)
        (plan if graph is None else graph.replay)()
        self.captured.setdefault(key)

    def clear(self) -> None:
        self.captured, self._place = {}, None  # torch refuses a pool whose graphs have all gone.

    def _try_capture(self, plan: Plan) -> torch.cuda.CUDAGraph | None:
        graph, cause = None, "it failed on another rank"
        token = in_capture.set(True)
        try:
            place = self._place or _new_place(self._device)
            graph = _capture(plan, self._device, *place)
            self._place = place
        except RuntimeError as error:
            cause = str(error)
        finally:
            in_capture.reset(token)
        if self._on_all_ranks(graph is not None):  # NCCL needs a collective to be in a graph on all ranks, or on none.
            return graph
        self._failed = True
        warnings.warn(f"A CUDA graph could not be captured, so steps without one will be slower: {cause}", stacklevel=2)
        return None


def _new_place(device: torch.device) -> _Place:
    # torch lends streams from a pool. Callers seldom draw on the urgent ones, whose work would be captured too.
    return torch.cuda.Stream(device, priority=-1), torch.cuda.graph_pool_handle()


def _capture(plan: Plan, device: torch.device, stream: torch.cuda.Stream, pool: Any) -> torch.cuda.CUDAGraph:
    """Runs nothing, so unlike `torch.cuda.graph` it need not wait for the device or empty the allocator."""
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
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            plan()
        finally:
            _end_capture(graph, device, pool)
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """If CUDA has invalidated the capture, torch raises before it tells its allocator and its generator of the end.
    Every later draw would then fail, until another capture had ended well."""
    try:
        graph.capture_end()
    except RuntimeError:
        _broken.append(graph)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with suppress(RuntimeError):
            scrap, trivial = torch.empty(1, device=device), torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="relaxed")
            scrap.zero_()
            trivial.capture_end()
        raise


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
