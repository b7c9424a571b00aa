"""The ranks that share a model. No other module touches torch.distributed."""

import atexit
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .. import env
from ..config import InferenceConfig

_TIMEOUT_FLAG = "DS_KI_RANK_TIMEOUT"
_TIMEOUT_SECONDS = 300
# Making a group opens new connections and needs every process, so engines of one size share theirs.
_subgroups: WeakKeyDictionary[Any, dict[tuple[int, str], Any]] = WeakKeyDictionary()
_calling: ContextVar[tuple[Any, ...]] = ContextVar("calling", default=())
_FAILED = -1  # No digest is negative.
_ALONE = nullcontext()


class RankError(RuntimeError):
    """Another rank could not be reached. The group cannot be used again."""


class OutOfStep(ValueError):
    """Raised on every rank that is still in the call, at the same point. The next call starts afresh."""


@dataclass
class Ranks:
    """Ranks meet in `agree` before every pass and every other collective, and when a call ends. One that fails between
    two meetings goes to the next and says so. The others are then never left waiting in a collective of another size.
    """

    rank: int = 0
    size: int = 1
    group: Any = None
    device: torch.device | None = None
    timeout: timedelta = timedelta(seconds=_TIMEOUT_SECONDS)
    _failure: str | None = None
    _process: int = field(default_factory=os.getpid)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def call(self) -> AbstractContextManager[None]:
        """Around a call that all ranks make. If it fails on one, it fails on all."""
        return _ALONE if self.size == 1 or self.group in _calling.get() else self._call()

    @contextmanager
    def _call(self) -> Iterator[None]:
        token = _calling.set((*_calling.get(), self.group))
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
            _calling.reset(token)

    def unbroken(self) -> AbstractContextManager[None]:
        """Around a pass, whose sums follow each other with no meeting between. Bad input fails on all ranks alike."""
        return _ALONE if self.size == 1 else self._unbroken()

    @contextmanager
    def _unbroken(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RankError):
            raise
        except BaseException as error:
            self._failure = f"Rank {self.rank} left the others in the middle of a pass ({error!r}). Restart all ranks."
            raise

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sums a contiguous tensor over the ranks, in place. Only in a pass, or straight after `agree`."""
        if self.size > 1:
            self._run(self.group.allreduce, tensor, dist.AllreduceOptions())

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives every rank the first rank's values."""
        if self.size > 1:
            self.agree("work", tensor.nbytes)
            self._run(self.group.broadcast, tensor, dist.BroadcastOptions())

    def agree(self, what: str, *values: bytes | str | int) -> None:
        """Raises on every rank unless all give the same values. Ranks that differ would sum unrelated rows."""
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

    def _gather(self, number: int) -> list[int]:
        everyone = torch.tensor([number * (rank == self.rank) for rank in range(self.size)], device=self.device)
        self.all_reduce(everyone)
        return everyone.tolist()

    def _run(self, collective: Callable[..., Any], tensor: torch.Tensor, options: Any) -> None:
        """Calls the group itself, since torch's functions take no time limit and gloo's own is half an hour."""
        if self._failure is not None:
            raise RankError(self._failure)
        if os.getpid() != self._process:
            raise RankError("A sharded model cannot run in a forked process, which lacks its rank's connections.")
        options.timeout = self.timeout
        try:
            collective([tensor], options).wait()
        except RuntimeError as error:
            self._failure = (
                f"Rank {self.rank} of {self.size} lost the others: one has died, or did not make the same call within "
                f"{self.timeout.total_seconds():g} s ({_TIMEOUT_FLAG}). Restart all ranks. The cause: {error}"
            )
            raise RankError(self._failure) from error


def local_device(config: InferenceConfig, own: torch.device) -> torch.device:
    """Where this process runs: the config's device or else `own`, with LOCAL_RANK's GPU unless one was chosen."""
    device = config.device or own
    # `model.cuda()` gives cuda:0 in every process, so only the config can choose that one.
    chosen = device.index is not None and (config.device is not None or device.index > 0)
    if config.mp_size == 1 or device.type != "cuda" or chosen:
        return device
    index, count = env.integer("LOCAL_RANK"), torch.cuda.device_count()
    if index is None or count == 1:  # Some launchers show each process only its own GPU.
        return device
    if index >= count:
        raise ValueError(f"LOCAL_RANK={index} has no GPU of its own: {count} are visible. Start one process a GPU.")
    return torch.device("cuda", index)


def join(config: InferenceConfig, device: torch.device) -> Ranks:
    """This process's place among `config.mp_size` ranks. Starts the process group if there is none."""
    size, group = config.mp_size, config.tp_group
    if group is not None:
        _check_group(group, size, device)
    if size == 1:
        return Ranks()
    if size > config.heads:
        raise ValueError(f"mp_size={size} is more than the model's {config.heads} attention heads")
    seconds = env.integer(_TIMEOUT_FLAG)
    if seconds == 0:
        raise ValueError(f"{_TIMEOUT_FLAG} must be at least 1 second")
    timeout = timedelta(seconds=seconds or _TIMEOUT_SECONDS)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # NCCL otherwise makes a context on the first GPU in every process.
    if group is None:
        backend = dist.get_default_backend_for_device(device)
        if not dist.is_initialized():
            _start(size, backend, timeout)
        group = _own_group(size, device, backend, timeout)
    return Ranks(dist.get_rank(group), size, group, device, timeout)


def _check_group(group: Any, size: int, device: torch.device) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"tp_group must be a process group that this process belongs to, not {group!r}")
    if group.size() != size:
        raise ValueError(f"mp_size={size}, but tp_group has {group.size()} ranks")
    if size > 1 and f"{device.type}:" not in (backends := dist.get_backend_config(group)):
        raise ValueError(f"tp_group serves {backends}, but the model runs on {device.type}")


def _check_world(world: int, size: int) -> None:
    if world < size or world % size:
        raise ValueError(f"mp_size={size} does not fit a world size of {world}: start {size} processes, or a multiple")


def _start(size: int, backend: str, timeout: timedelta) -> None:
    rank, world = env.integer("RANK"), env.integer("WORLD_SIZE")
    if rank is None or world is None:
        raise ValueError(
            f"mp_size={size} needs {size} processes, but RANK and WORLD_SIZE are not both set. "
            f"Start them with: torchrun --nproc-per-node {size} script.py"
        )
    _check_world(world, size)
    if rank >= world:
        raise ValueError(f"RANK={rank} is not below WORLD_SIZE={world}")
    try:
        dist.init_process_group(backend, rank=rank, world_size=world, timeout=timeout)
    except RuntimeError as error:
        raise RankError(
            f"Rank {rank} of {world} did not meet the others at MASTER_ADDR and MASTER_PORT within "
            f"{timeout.total_seconds():g} s ({_TIMEOUT_FLAG}). The cause: {error}"
        ) from error
    atexit.register(_stop)


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _own_group(size: int, device: torch.device, backend: str, timeout: timedelta) -> Any:
    """Each run of `size` consecutive processes holds one copy of the model."""
    world = dist.get_world_size()
    _check_world(world, size)
    if world == size and f"{device.type}:{backend}" in dist.get_backend_config():
        return dist.group.WORLD
    groups = _subgroups.setdefault(dist.group.WORLD, {})
    if (size, backend) not in groups:
        try:
            groups[size, backend] = dist.new_subgroups(size, timeout=timeout, backend=backend)[0]
        except RuntimeError as error:
            raise RankError(f"Not all {world} processes asked for mp_size={size}. The cause: {error}") from error
    return groups[size, backend]
