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
_forking = threading.RLock()
_held: list[Any] = []


def count() -> int:
    """torch's threads, within the container's quota: one that is throttled keeps all the others waiting."""
    wanted = torch.get_num_threads()
    return min(wanted, container.cpu_quota() or wanted)


def fork_safe_lock() -> Any:
    """A fork waits until no other thread holds it, so the child finds what it guards whole and free."""
    lock = threading.RLock()
    with _forking:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    _forking.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)
    # A child has none of GNU OpenMP's workers, but would wait for them. Both sides start new ones when next needed.
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _forking.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
