"""Gives each CPU rank of a machine cores of its own, before it packs its weights, which then lie in their memory."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from .. import env
from ..system import container

_CPUS = Path("/sys/devices/system/cpu")
_chosen_threads = False


def use_threads(count: int) -> None:
    """The user's choice, which `take_own` then leaves alone."""
    global _chosen_threads
    _chosen_threads = True
    torch.set_num_threads(count)


def take_own() -> None:
    """Its part of the launcher's cores, unless it has been bound to others. The launcher must give the ranks' count."""
    rank, ranks = env.integer("LOCAL_RANK"), env.integer("LOCAL_WORLD_SIZE") or env.integer("LOCAL_SIZE")
    if rank is None or ranks is None or rank >= ranks or not hasattr(os, "sched_setaffinity"):
        return
    with suppress(OSError):  # A sandbox may forbid it.
        allowed, launchers = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
        every = _cores(allowed | launchers)
        own = every[len(every) * rank // ranks : len(every) * (rank + 1) // ranks]
        if allowed == launchers and 1 < ranks <= len(every) and not env.binds_threads():
            _bind({cpu for core in own for cpu in core})
        cores, quota = min(len(own), len(_cores(allowed))), container.cpu_quota()
        _fit_threads(max(cores if quota is None else min(cores, quota // ranks), 1))


def _cores(cpus: set[int]) -> list[list[int]]:
    """Each physical core's processors, one NUMA node after another. Equal runs of them keep to the nodes wherever the
    counts allow; where they do not, equal shares matter more, since the slowest rank sets the pace."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(cpus):
        folder, first = _CPUS / f"cpu{cpu}", cpu
        node = next((int(each.name.removeprefix("node")) for each in folder.glob("node[0-9]*")), 0)
        with suppress(OSError):
            first = int((folder / "topology/thread_siblings_list").read_text().replace("-", ",").split(",")[0])
        cores.setdefault((node, first), []).append(cpu)
    return [cores[key] for key in sorted(cores)]


def _bind(cpus: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def _fit_threads(cores: int) -> None:
    """torch's default is every core of the machine, and torchrun's is one thread."""
    threads = torch.get_num_threads()
    is_default = threads == 1 and _set_by_torchrun() if env.sets_threads() else threads > cores
    if is_default and not _chosen_threads:
        torch.set_num_threads(cores)


def _set_by_torchrun() -> bool:
    """It adds OMP_NUM_THREADS=1 for its workers if it was itself started without."""
    if not env.under_torchrun():
        return False
    started_with = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    return not any(each.startswith((b"OMP_NUM_THREADS=", b"MKL_NUM_THREADS=")) for each in started_with)
