"""The memory and the processors that this process may use, under either version of Linux's control groups."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
# A limit's file, and the counters of memory that the kernel cannot take back; in version 2, then in version 1.
_MEMORY = (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem")))
_QUOTA = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# Each group has the files of one version at most, and a limit reads "max" where there is none.
_NO_LIMIT = (OSError, KeyError, ValueError)


def free_memory() -> float:
    """In bytes; infinite where the system does not say."""
    free = float("inf")
    with suppress(*_NO_LIMIT):
        system = _counters(_ROOT / "proc/meminfo")
        free = 1024 * (system["MemAvailable:"] + system["SwapFree:"])
    for group in _groups("memory"):
        for file, names in _MEMORY:
            with suppress(*_NO_LIMIT):
                limit, used = int((group / file).read_text()), _counters(group / "memory.stat")
                free = min(free, limit - sum(used.get(name, 0) for name in names))
    return free


@cache
def cpu_quota() -> int | None:
    """How many threads can run all the time without being throttled, if there is a quota."""
    quotas = []
    for group in _groups("cpu"):
        for files in _QUOTA:
            with suppress(*_NO_LIMIT):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                quotas += [max(quota // period, 1)] if quota > 0 else []
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it. A container may mount only the lower ones, at the
    place of the root."""
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = _ROOT / "sys/fs/cgroup" / (controllers and controller), PurePosixPath(path.lstrip("/"))
                yield from (mount / each for each in (own, *own.parents))


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
