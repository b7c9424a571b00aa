"""The `Link` interface for exchanging tensors between ranks, and its general implementation on torch.distributed."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.graph import Graphs

Bounds = tuple[int, ...]
"""Where each rank's part of an axis begins, and where the last one ends."""


class Link(Protocol):
    """The transport of collectives. Tensors must be contiguous. Losing a rank raises `RuntimeError`."""

    capturable: bool
    """Whether a CUDA graph can capture the link's collectives."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum fp32 values over the ranks, in place."""

    def all_gather(self, part: Tensor, out: Tensor, bounds: Bounds) -> None:
        """Concatenate the ranks' parts along the last axis."""

    def broadcast(self, tensor: Tensor) -> None:
        """Copy rank 0's values to every rank, in place."""

    def check(self) -> None:
        """Raise if a collective inside a plan has failed."""

    def abandon(self) -> None:
        """Tell the other ranks to stop waiting for this one, if the link can."""


class GroupLink:
    def __init__(self, group: Any, timeout: timedelta, capturable: bool = False) -> None:
        self._group, self._timeout, self.capturable = group, timeout, capturable

    def all_reduce(self, tensor: Tensor) -> None:
        self._run(self._group.allreduce, dist.AllreduceOptions(), [tensor])

    def all_gather(self, part: Tensor, out: Tensor, bounds: Bounds) -> None:
        """Pad the parts and gather them, since torch's back ends need parts of equal size."""
        widths = [stop - start for start, stop in pairwise(bounds)]
        with torch.inference_mode(False):  # gloo writes to it from a thread of its own.
            padded = part.new_empty(1 + len(widths), *part.shape[:-1], max(widths))
        padded[0, ..., : part.shape[-1]] = part
        local, *parts = padded.unbind()
        self._run(self._group.allgather, dist.distributed_c10d.AllgatherOptions(), [parts], [local])
        torch.cat([gathered[..., :width] for gathered, width in zip(parts, widths, strict=True)], -1, out=out)

    def broadcast(self, tensor: Tensor) -> None:
        self._run(self._group.broadcast, dist.BroadcastOptions(), [tensor])

    def check(self) -> None:
        """Do nothing: this link's collectives run between a plan's segments, and raise there."""

    def abandon(self) -> None:
        """Do nothing: a process group has no way to tell the other ranks."""

    def _run(self, collective: Callable[..., Any], options: Any, *tensors: Any) -> None:
        """Call the group's method directly, since torch's functions take no timeout and gloo's is half an hour."""
        options.timeout = self._timeout
        collective(*tensors, options).wait()


def free_before_shutdown(group: Any, graphs: Graphs) -> None:
    """Free `graphs` before `group` shuts down. NCCL would otherwise wait forever for graphs with its collectives."""
    _graphs_by_group().setdefault(group, WeakSet()).add(graphs)


@cache
def _graphs_by_group() -> WeakKeyDictionary[Any, WeakSet[Graphs]]:
    """Return each group's graphs. This patches `shutdown`, since groups have no exit hook and take no attributes."""
    holders: WeakKeyDictionary[Any, WeakSet[Graphs]] = WeakKeyDictionary()
    original_shutdown = dist.ProcessGroup.shutdown

    def shutdown(group: Any) -> None:
        for graphs in holders.pop(group, ()):
            graphs.clear()
        original_shutdown(group)

    dist.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign, assignment]
    return holders
