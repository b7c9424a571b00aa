"""How many threads the CPU kernels use, and what lets them run in a forked child."""

import ctypes
import os
import threading
import weakref
from typing import Any

import torch

from . import container

_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft.
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_fork_lock = threading.RLock()
_held_locks: list[Any] = []


def count() -> int:
    """Return torch's thread count, capped by the container's quota: a throttled thread stalls all the others."""
    wanted = torch.get_num_threads()
    return min(wanted, container.cpu_quota() or wanted)


def fork_safe_lock() -> Any:
    """Return a lock that a fork waits for, so that the child finds it free and the guarded state consistent."""
    lock = threading.RLock()
    with _fork_lock:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    _fork_lock.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held_locks.append(lock)
    # A child has none of GNU OpenMP's workers, but would wait for them. Both sides start new ones when next needed.
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


def _after_fork() -> None:
    while _held_locks:
        _held_locks.pop().release()
    _fork_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
