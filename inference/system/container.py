"""The memory and CPU limits of this process, under Linux's cgroups v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
# The limit's file and the counters of unreclaimable memory, for cgroups v2 and then for v1.
_MEMORY = (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem")))
_QUOTA = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# Each group has the files of one version at most, and a limit reads "max" where there is none.
_NO_LIMIT_ERRORS = (OSError, KeyError, ValueError)


def free_memory() -> float:
    """Return the bytes that this process can still allocate, or infinity if the system does not say."""
    free = float("inf")
    with suppress(*_NO_LIMIT_ERRORS):
        system = _counters(_ROOT / "proc/meminfo")
        free = 1024 * (system["MemAvailable:"] + system["SwapFree:"])
    for group in _groups("memory"):
        for file, names in _MEMORY:
            with suppress(*_NO_LIMIT_ERRORS):
                limit, used = int((group / file).read_text()), _counters(group / "memory.stat")
                free = min(free, limit - sum(used.get(name, 0) for name in names))
    return free


@cache
def cpu_quota() -> int | None:
    """Return how many threads can run continuously without being throttled, or None if there is no quota."""
    quotas = []
    for group in _groups("cpu"):
        for files in _QUOTA:
            with suppress(*_NO_LIMIT_ERRORS):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                quotas += [max(quota // period, 1)] if quota > 0 else []
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors.

    A container may mount only the lower ones, in place of the root.
    """
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, cgroup = _ROOT / "sys/fs/cgroup" / (controllers and controller), PurePosixPath(path.lstrip("/"))
                yield from (mount / folder for folder in (cgroup, *cgroup.parents))


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
