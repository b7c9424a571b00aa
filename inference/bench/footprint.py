"""Measures this process's memory use. Host figures come from Linux's /proc, and are None on other systems."""

import gc
import re
from contextlib import suppress
from pathlib import Path

import torch

from ..system import resident


def _proc_bytes(file: str, field: str) -> int | None:
    with suppress(OSError):
        if match := re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return 1024 * int(match[1])
    return None


def in_use(device: torch.device) -> int | None:
    """Return the bytes in use on `device`, after collecting garbage and trimming the heap."""
    gc.collect()
    resident.trim_heap()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else _proc_bytes("/proc/self/status", "VmRSS")


def reset_peak(device: torch.device) -> bool:
    """Reset the counter that `peak` reads, and return whether that succeeded."""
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
