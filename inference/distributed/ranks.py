"""The collectives of the ranks that share a model, and the checks that keep them in lockstep."""

import hashlib
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch

from ..runtime.graph import in_capture
from .link import Bounds, Link

TIMEOUT_FLAG = "DS_KI_RANK_TIMEOUT"
TIMEOUT_SECONDS = 300
_groups_in_call: ContextVar[tuple[Any, ...]] = ContextVar("calling", default=())
_FAILED = -1  # No digest is negative.
_NO_OP_CONTEXT = nullcontext()
_ROUNDING_TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps
T = TypeVar("T")


class RankError(RuntimeError):
    """Another rank could not be reached. The group cannot be used again."""


class OutOfStep(ValueError):
    """The ranks have diverged. Every rank still in the call raises it at the same point; the next call can succeed."""


@dataclass
class Ranks:
    """This process's rank in a tensor-parallel group, and the group's collectives.

    The ranks synchronize in `agree` before every forward pass and every other collective, and when a call ends. A rank
    that fails between two such points goes to the next one and reports the failure. The others are then never left
    waiting in a collective of another size.
    """

    rank: int = 0
    size: int = 1
    group: Any = None
    device: torch.device | None = None
    timeout: timedelta = timedelta(seconds=TIMEOUT_SECONDS)
    link: Link | None = None
    sync_count: int = field(default=0, compare=False)
    """How many times the ranks have synchronized, which is the same on all of them."""
    _failure: str | None = None
    _process: int = field(default_factory=os.getpid)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can capture the collectives."""
        return self.link is not None and self.link.capturable

    def bounds(self, count: int) -> Bounds:
        """Return the boundaries of the ranks' shards of `range(count)`, which differ in size by one at most."""
        return tuple([count * rank // self.size for rank in range(self.size + 1)])

    def shard_range(self, count: int) -> range:
        return range(*self.bounds(count)[self.rank : self.rank + 2])

    def call(self) -> AbstractContextManager[None]:
        """Return a context for a call that all ranks make. If the call fails on one rank, it fails on all."""
        return _NO_OP_CONTEXT if self.size == 1 or self.group in _groups_in_call.get() else self._call()

    @contextmanager
    def _call(self) -> Iterator[None]:
        token = _groups_in_call.set((*_groups_in_call.get(), self.group))
        try:
            yield
        except OutOfStep:
            raise
        except BaseException:
            with suppress(RankError):
                self._gather(_FAILED)
            raise
        else:
            self.agree("work")
        finally:
            _groups_in_call.reset(token)

    def forward_pass(self) -> AbstractContextManager[None]:
        """Return a context for a forward pass, whose all-reduces follow each other with no `agree` between them.

        A `ValueError` leaves the group usable, since bad input fails on all ranks alike.
        """
        return _NO_OP_CONTEXT if self.size == 1 else self._unbroken()

    @contextmanager
    def _unbroken(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RankError):
            raise
        except BaseException as error:
            with suppress(RankError):
                self._run(lambda link: link.abandon())
            self._failure = f"Rank {self.rank} left the others in the middle of a pass ({error!r}). Restart all ranks."
            raise
        self._run(lambda link: link.check())

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum a contiguous fp32 tensor over the ranks, in place. Call it only in a pass, or straight after `agree`."""
        if self.size > 1:
            _check_layout(tensor, tensor.shape, torch.float32)
            self._run(lambda link: link.all_reduce(tensor))

    def all_gather(self, part: torch.Tensor, out: torch.Tensor, unit: int = 1) -> None:
        """Gather the ranks' `shard_range` shards of the last axis of `out`, which is split in whole `unit`s.

        Call it only in a pass, or straight after `agree`.
        """
        bounds = tuple([bound * unit for bound in self.bounds(out.shape[-1] // unit)])
        _check_layout(part, (*out.shape[:-1], bounds[self.rank + 1] - bounds[self.rank]), out.dtype)
        _check_layout(out, (*out.shape[:-1], bounds[-1]), out.dtype)
        self._run(lambda link: link.all_gather(part, out, bounds))

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copy rank 0's values to every rank."""
        if self.size > 1:
            _check_layout(tensor, tensor.shape, tensor.dtype)
            self.agree("work", tensor.nbytes)
            self._run(lambda link: link.broadcast(tensor))

    def share(self, value: T) -> T:
        """Return rank 0's `value` on every rank. It is pickled, as in torch's `broadcast_object_list`."""
        if self.size == 1:
            return value
        data = bytearray(pickle.dumps(value))
        self.agree("work", "share")
        size = self._gather(len(data))[0]
        shared = torch.frombuffer(bytearray(size) if self.rank else data, dtype=torch.uint8).to(self.device)
        self._run(lambda link: link.broadcast(shared))
        return pickle.loads(shared.numpy(force=True).tobytes()) if self.rank else value

    def compute_on_rank0(self, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0 only, and return its result on every rank. The others wait without a timeout."""
        if self.size == 1:
            return compute()
        result: list[T] = []
        if not self.rank:
            with self._heartbeat():
                result = [compute()]
        while not (result := self.share(result)):
            pass
        return result[0]

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(self.timeout.total_seconds() / 4):
                self.share([])

        with ThreadPoolExecutor(1) as thread:
            heartbeat_done = thread.submit(beat)
            try:
                yield
            finally:
                done.set()
                heartbeat_done.result()

    def all_min(self, number: int) -> int:
        """Return the minimum over the ranks, for a choice that depends on local state such as free memory."""
        if self.size == 1:
            return number
        self.agree("work", "least")
        return min(self._gather(number))

    def agree(self, what: str, *values: bytes | str | int) -> None:
        """Raise on every rank unless all give the same values. Ranks that differ would sum unrelated rows."""
        if self.size == 1:
            return
        digest = hashlib.blake2b(what.encode(), digest_size=7)
        for value in values:
            digest.update(value if isinstance(value, bytes) else f"{value};".encode())
        digests = self._gather(int.from_bytes(digest.digest()))
        if failed := [rank for rank, found in enumerate(digests) if found == _FAILED]:
            raise OutOfStep(f"The call failed on ranks {failed}, so every rank gave it up. Their errors say why.")
        if others := [rank for rank, found in enumerate(digests) if found != digests[0]]:
            raise OutOfStep(
                f"The ranks were not given the same {what}: ranks {others} differ from rank 0. "
                "Every rank must make the same calls, with the same arguments, in the same order."
            )

    def agree_within_rounding(self, what: str, values: torch.Tensor) -> None:
        """Like `agree`, for floating values, which machines with different processors may round differently."""
        if self.size == 1:
            return
        local = values.detach().to(self.device, torch.float32)
        self.agree(what, *local.shape)
        self.broadcast(reference := local.clone(memory_format=torch.contiguous_format))
        magnitudes = reference.abs()
        self.agree(
            what,
            not (
                (local - reference).abs() > _ROUNDING_TOLERANCE * (magnitudes + magnitudes.mean(-1, keepdim=True))
            ).any(),
        )

    def _gather(self, number: int) -> list[int]:
        self.sync_count += 1
        numbers = np.array([number] * (1 + self.size), np.int64)
        local, gathered = (torch.from_numpy(array).to(self.device) for array in (numbers[:1], numbers[1:]))
        self._run(lambda link: link.all_gather(local, gathered, tuple(range(self.size + 1))))
        return gathered.tolist()

    def _run(self, collective: Callable[[Link], None]) -> None:
        if self._failure is not None:
            raise RankError(self._failure)
        if os.getpid() != self._process:
            raise RankError("A sharded model cannot run in a forked process, which lacks its rank's connections.")
        assert self.link is not None
        try:
            collective(self.link)
        except RuntimeError as error:
            if in_capture.get():  # Nothing was sent, and the step can still run without a graph.
                raise
            self._failure = (
                f"Rank {self.rank} of {self.size} lost the others: one has died, or did not make the same call within "
                f"{self.timeout.total_seconds():g} s ({TIMEOUT_FLAG}). Restart all ranks. The cause: {error}"
            )
            raise RankError(self._failure) from error


def _check_layout(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Check the shape, dtype and contiguity of a tensor, since a kernel may be given its address."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
        raise TypeError(f"A collective needs contiguous {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
