"""How much memory this process holds. Linux says; elsewhere the host's figures are None."""

import gc
import re
from contextlib import suppress
from pathlib import Path

import torch

from ..system import resident


def _proc_bytes(file: str, field: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return None


def in_use(device: torch.device) -> int | None:
    """Bytes held, once garbage has been given back."""
    gc.collect()
    resident.trim_heap()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else _proc_bytes("/proc/self/status", "VmRSS")


def private_memory() -> int | None:
    """The host's bytes that are no file's, and so cannot be shared with another process that maps it."""
    return _proc_bytes("/proc/self/status", "RssAnon")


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
