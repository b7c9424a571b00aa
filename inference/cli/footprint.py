"""How much memory there is, and how much this process holds. Linux says; elsewhere the host's figures are None."""

import gc
import re
from contextlib import suppress
from pathlib import Path

import torch

from ..runtime import memory

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _proc_bytes(file: str, field: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return None


def available(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [_proc_bytes("/proc/meminfo", "MemAvailable")]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(filter(None, limits), default=None)


def require(needed: int, device: torch.device, what: str) -> None:
    """Linux grants memory that it lacks and kills the process later, so a request is weighed before it is made."""
    free = available(device)
    if free is not None and needed > free:
        raise MemoryError(f"{what} needs about {needed / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB free")


def in_use(device: torch.device) -> int | None:
    """Bytes held, once garbage has been given back."""
    gc.collect()
    memory.trim()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else _proc_bytes("/proc/self/status", "VmRSS")


def reset_peak(device: torch.device) -> bool:
    """Whether `peak` now counts from here."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return True
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return _proc_bytes("/proc/self/status", "VmHWM")
