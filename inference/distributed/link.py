"""How ranks exchange tensors, and the way that works between any of them: torch.distributed."""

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
    """Tensors are contiguous. A rank that is lost is a `RuntimeError`."""

    capturable: bool
    """Whether a CUDA graph can hold its collectives."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums fp32 values in place."""

    def all_gather(self, part: Tensor, out: Tensor, bounds: Bounds) -> None:
        """Joins the ranks' parts along the last axis."""

    def broadcast(self, tensor: Tensor) -> None:
        """From the first rank, in place."""

    def check(self) -> None:
        """Raises if a collective inside a plan has failed."""

    def abandon(self) -> None:
        """Spares the others the wait for this rank, if it can."""


class GroupLink:
    def __init__(self, group: Any, timeout: timedelta, capturable: bool = False) -> None:
        self._group, self._timeout, self.capturable = group, timeout, capturable

    def all_reduce(self, tensor: Tensor) -> None:
        self._run(self._group.allreduce, dist.AllreduceOptions(), [tensor])

    def all_gather(self, part: Tensor, out: Tensor, bounds: Bounds) -> None:
        """The back ends need parts of one size."""
        widths = [stop - start for start, stop in pairwise(bounds)]
        with torch.inference_mode(False):  # gloo writes to it from a thread of its own.
            padded = part.new_empty(1 + len(widths), *part.shape[:-1], max(widths))
        padded[0, ..., : part.shape[-1]] = part
        own, *parts = padded.unbind()
        self._run(self._group.allgather, dist.distributed_c10d.AllgatherOptions(), [parts], [own])
        torch.cat([each[..., :width] for each, width in zip(parts, widths, strict=True)], -1, out=out)

    def broadcast(self, tensor: Tensor) -> None:
        self._run(self._group.broadcast, dist.BroadcastOptions(), [tensor])

    def check(self) -> None:
        """Its collectives run between a plan's segments, and raise there."""

    def abandon(self) -> None:
        """A group has no way to say so."""

    def _run(self, collective: Callable[..., Any], options: Any, *tensors: Any) -> None:
        """Calls the group itself, since torch's functions take no time limit and gloo's own is half an hour."""
        options.timeout = self._timeout
        collective(*tensors, options).wait()


def free_before_shutdown(group: Any, graphs: Graphs) -> None:
    """NCCL waits for every graph that holds one of a group's collectives, so `destroy_process_group` would hang."""
    _graphs_by_group().setdefault(group, WeakSet()).add(graphs)


@cache
def _graphs_by_group() -> WeakKeyDictionary[Any, WeakSet[Graphs]]:
    """torch has no hook for a group's end, and its instances take no attributes."""
    holders: WeakKeyDictionary[Any, WeakSet[Graphs]] = WeakKeyDictionary()
    stock = dist.ProcessGroup.shutdown

    def shutdown(group: Any) -> None:
        for graphs in holders.pop(group, ()):
            graphs.clear()
        stock(group)

    dist.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign, assignment]
    return holders
