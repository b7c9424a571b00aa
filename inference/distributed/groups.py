"""Finds this process's device, its process group and its link to the other ranks, and creates any that is missing."""

import atexit
import socket
import warnings
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .. import env
from ..config import InferenceConfig
from ..runtime.target import Target
from . import cores
from .link import GroupLink
from .ranks import TIMEOUT_FLAG, TIMEOUT_SECONDS, RankError, Ranks
from .segment import Segment, SharedLink

# Making a group opens new connections and needs every process, so engines of one size share theirs.
_subgroups: WeakKeyDictionary[Any, dict[tuple[int, str], Any]] = WeakKeyDictionary()
# Engines share a segment too, so a failing rank reports it where the others wait, whichever engine they are in.
_segments: WeakKeyDictionary[Any, Segment] = WeakKeyDictionary()


def local_device(config: InferenceConfig, default: torch.device) -> torch.device:
    """Return this process's device: the config's or else `default`, on LOCAL_RANK's GPU unless one was chosen."""
    device = config.device or default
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


def join(config: InferenceConfig, target: Target) -> Ranks:
    """Join a tensor-parallel group of `config.mp_size` ranks, and start the process group if there is none."""
    size, group, device = config.mp_size, config.tp_group, target.device
    if group is not None:
        _check_group(group, size, device)
    if size == 1:
        return Ranks()
    if size > config.heads:
        raise ValueError(f"mp_size={size} is more than the model's {config.heads} attention heads")
    seconds = env.integer(TIMEOUT_FLAG)
    if seconds == 0:
        raise ValueError(f"{TIMEOUT_FLAG} must be at least 1 second")
    timeout = timedelta(seconds=seconds or TIMEOUT_SECONDS)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # NCCL otherwise makes a context on the first GPU in every process.
    if group is None:
        backend = dist.get_default_backend_for_device(device)
        if not dist.is_initialized():
            _start(size, backend, timeout)
        group = _tensor_parallel_group(size, device, backend, timeout)
    link = GroupLink(group, timeout, _is_nccl(group, device))
    ranks = Ranks(dist.get_rank(group), size, group, device, timeout, link)
    if device.type == "cpu":
        with ranks.call():
            kernels = target.kernels() if target.backend_of("all_reduce") == "cpu" else None
            if (
                ranks.all_min(kernels is not None)
                and kernels
                and (segment := _segments.get(group) or _open_shared_segment(ranks))
            ):
                _segments[group], ranks.link = segment, SharedLink(segment, kernels, timeout)
        cores.pin_rank_to_cores()  # After the build, which one rank makes for all.
    return ranks


def _is_nccl(group: Any, device: torch.device) -> bool:
    return f"{device.type}:nccl" in dist.get_backend_config(group)


def _open_shared_segment(ranks: Ranks) -> Segment | None:
    """Return a new shared-memory segment, or None unless every rank can open it."""
    segment, cause = None, "another rank cannot"
    try:
        segment = None if ranks.rank else Segment.create(ranks.size)
    except (OSError, AttributeError) as error:  # Only Linux has memfd_create.
        cause = str(error)
    host, address = ranks.share((socket.gethostname(), segment and segment.address))
    try:
        segment = Segment.open(address, ranks.rank, ranks.size) if ranks.rank and address else segment
    except OSError as error:
        cause = str(error)
    if ranks.all_min(segment is not None):
        return segment
    if ranks.all_min(host == socket.gethostname()):
        warnings.warn(
            f"The ranks are on one machine but cannot share memory ({cause}), so they talk through gloo, which is far "
            "slower. Start them as one user, in one container; DS_KI_FALLBACK=all_reduce chooses gloo.",
            stacklevel=2,
        )
    return None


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
            f"{timeout.total_seconds():g} s ({TIMEOUT_FLAG}). The cause: {error}"
        ) from error
    atexit.register(_stop)


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _tensor_parallel_group(size: int, device: torch.device, backend: str, timeout: timedelta) -> Any:
    """Return this process's group. Each run of `size` consecutive processes holds one copy of the model."""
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
