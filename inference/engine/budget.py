"""Refuses a request that cannot fit. Linux grants memory that it does not have, and kills the process later."""

from contextlib import suppress
from pathlib import Path

import torch

_ALWAYS_FITS = 64 << 20


def require(size: int, device: torch.device, what: str) -> None:
    """Only for host memory: an accelerator's allocator refuses by itself."""
    if size > _ALWAYS_FITS and device.type == "cpu" and size > (free := available()):
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free: "
            "use a smaller batch or fewer tokens"
        )


def available() -> float:
    """Bytes of host memory, within the container's limit if there is one."""
    free = float("inf")
    with suppress(OSError, KeyError):
        system = _counters("/proc/meminfo")
        free = 1024 * (system["MemAvailable:"] + system["SwapFree:"])
    with suppress(OSError, KeyError, ValueError):  # The limit reads "max" if there is none.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - _used_in_container())
    return free


def _used_in_container() -> int:
    counters = _counters("/sys/fs/cgroup/memory.stat")
    return counters["anon"] + counters["shmem"]


def _counters(path: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, Path(path).read_text().splitlines())}
