"""Shared memory for the CPU ranks of one machine, and the link over it. Its kernels are in cpu/collective.cpp.

The memory is an anonymous file (memfd). So it takes no space in /dev/shm, and is freed when its last process exits,
however that happens. The other ranks open it through its creator's /proc entry, which only the same user can see.
"""

import fcntl
import mmap
import os
import secrets
import weakref
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..runtime import abi
from ..runtime.backend import Backend
from ..runtime.plan import bind
from .link import Bounds

SLOT_BYTES = 256 << 10  # Two of them stay in a core's second-level cache.
_HOST = torch.device("cpu")
_FAULT_MESSAGES = {
    "peer_ended": "rank {} has ended",
    "peer_late": "rank {} is late",
    "peer_failed": "rank {} has given up",
    "other_size": "rank {} is in a collective of another size",
    "abandoned": "this rank has given up",
}


class Address(NamedTuple):
    path: str
    name: str
    """A random name, since another machine may have the same process id and descriptor number."""


class Segment:
    def __init__(self, descriptor: int, address: Address, rank: int, ranks: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        size = ranks * (abi.MAILBOX_BYTES + 2 * SLOT_BYTES)
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, size)  # Allocate now: a page refused later would crash the process.
        memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self.address, self.ranks = address, ranks
        self.mailbox = np.frombuffer(memory.numpy(), abi.MAILBOX, 1, rank * abi.MAILBOX_BYTES)
        self.fields = dict(segment=memory, rank=rank, ranks=ranks, slot_bytes=SLOT_BYTES, descriptor=descriptor)

    @classmethod
    def create(cls, ranks: int) -> Self:
        name = f"fused-inference-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        return cls(descriptor, Address(f"/proc/{os.getpid()}/fd/{descriptor}", name), 0, ranks)

    @classmethod
    def open(cls, address: Address, rank: int, ranks: int) -> Self:
        if address.name not in os.readlink(address.path):
            raise FileNotFoundError(f"{address.path} is another process's file")
        return cls(os.open(address.path, os.O_RDWR), address, rank, ranks)


class SharedLink:
    capturable = False

    def __init__(self, segment: Segment, kernels: Backend, timeout: timedelta) -> None:
        self._segment, self.kernels, self._fault = segment, kernels, segment.mailbox["fault"]
        self.fields = segment.fields | {"timeout": timeout.total_seconds()}
        """The fields of `CollectiveParams` that never change."""
        self._reduce = self._bind("all_reduce_fp32", "width", "x", rows=1)
        self._gather = self._bind("all_gather_bytes", "rows", "bounds", "part", "out")

    def all_reduce(self, tensor: Tensor) -> None:
        self.kernels.launch(self._reduce, _HOST, tensor.numel(), tensor.numel(), tensor.data_ptr())
        self.check()

    def all_gather(self, part: Tensor, out: Tensor, bounds: Bounds) -> None:
        if size := out.numel():
            in_bytes = byte_bounds(bounds, out.element_size())
            addresses = in_bytes.data_ptr(), part.data_ptr(), out.data_ptr()
            self.kernels.launch(self._gather, _HOST, size, size // bounds[-1], *addresses)
            self.check()

    def broadcast(self, tensor: Tensor) -> None:
        self.all_gather(tensor, tensor, (0, *[tensor.numel()] * self._segment.ranks))

    def check(self) -> None:
        if fault := self._fault[0]:
            raise RuntimeError(_FAULT_MESSAGES[abi.FAULTS[fault]].format(self._segment.mailbox["peer"][0]))

    def abandon(self) -> None:
        self._fault[0] = self._fault[0] or abi.FAULTS.index("abandoned")

    def _bind(self, kernel: str, *left_open: str, **fields: Any) -> Any:
        fields |= self.fields | {"step": None} | dict.fromkeys(left_open, 0)
        return bind(self.kernels, kernel, fields).leaving_open(left_open)


@lru_cache(maxsize=64)
def byte_bounds(bounds: Bounds, element_size: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(bounds, np.int64) * element_size)
