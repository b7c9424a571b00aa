"""Pins each CPU rank to separate cores before it packs its weights, so that they land on those cores' NUMA node."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from .. import env
from ..system import container

_CPUS = Path("/sys/devices/system/cpu")
_chosen_threads = False


def use_threads(count: int) -> None:
    """Set the user's thread count, which `pin_rank_to_cores` then leaves unchanged."""
    global _chosen_threads
    _chosen_threads = True
    torch.set_num_threads(count)


def pin_rank_to_cores() -> None:
    """Pin this rank to its share of the launcher's cores, unless it is already pinned, and fit its thread count.

    This does nothing unless the launcher gives the local rank and the number of local ranks.
    """
    rank, ranks = env.integer("LOCAL_RANK"), env.integer("LOCAL_WORLD_SIZE") or env.integer("LOCAL_SIZE")
    if rank is None or ranks is None or rank >= ranks or not hasattr(os, "sched_setaffinity"):
        return
    with suppress(OSError):  # A sandbox may forbid it.
        allowed, launcher_cpus = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
        all_cores = _cores(allowed | launcher_cpus)
        my_cores = all_cores[len(all_cores) * rank // ranks : len(all_cores) * (rank + 1) // ranks]
        if allowed == launcher_cpus and 1 < ranks <= len(all_cores) and not env.binds_threads():
            _bind({cpu for core in my_cores for cpu in core})
        cores, quota = min(len(my_cores), len(_cores(allowed))), container.cpu_quota()
        _fit_threads(max(cores if quota is None else min(cores, quota // ranks), 1))


def _cores(cpus: set[int]) -> list[list[int]]:
    """Return the logical CPUs of each physical core, sorted by NUMA node.

    Equal slices of the list follow the nodes wherever the counts allow. Where they do not, equal shares matter more,
    since the slowest rank sets the pace.
    """
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(cpus):
        folder, first = _CPUS / f"cpu{cpu}", cpu
        node = next((int(entry.name.removeprefix("node")) for entry in folder.glob("node[0-9]*")), 0)
        with suppress(OSError):
            first = int((folder / "topology/thread_siblings_list").read_text().replace("-", ",").split(",")[0])
        cores.setdefault((node, first), []).append(cpu)
    return [cores[key] for key in sorted(cores)]


def _bind(cpus: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def _fit_threads(cores: int) -> None:
    """Use `cores` threads if the count is still a default: every core for torch, or one thread for torchrun."""
    threads = torch.get_num_threads()
    is_default = threads == 1 and _set_by_torchrun() if env.sets_threads() else threads > cores
    if is_default and not _chosen_threads:
        torch.set_num_threads(cores)


def _set_by_torchrun() -> bool:
    """Return whether OMP_NUM_THREADS came from torchrun, which sets it to 1 if its own environment has no count."""
    if not env.under_torchrun():
        return False
    parent_env = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    return not any(variable.startswith((b"OMP_NUM_THREADS=", b"MKL_NUM_THREADS=")) for variable in parent_env)
