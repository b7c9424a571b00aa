"""Batches small forward passes from several threads into one step, so that the weights are read only once."""

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from ..batching.packing import Batch


@dataclass(eq=False)
class Pass:
    """One forward pass that keeps no KV cache."""

    batch: Batch
    result: torch.Tensor
    kind: Hashable
    """Only passes of the same kind can share a step."""
    done: bool = False


class PassQueue:
    """Batches passes without waiting for more to arrive: those that arrive during one step make up the next."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock, self._busy, self._process = threading.RLock(), False, os.getpid()
        self._changed = threading.Condition(self._lock)
        self._waiting: list[Pass] = []

    def run(self, request: Pass, capacity: int, run_all: Callable[[list[Pass]], None]) -> None:
        """Run `request` along with any waiting passes that fit in `capacity` tokens. If `run_all` fails, the other
        passes that it was given are retried by their own threads."""
        if self._process != os.getpid():  # A forked child has none of the other threads.
            self._reset()
        passes: list[Pass] = []
        try:
            with self._lock:
                self._waiting.append(request)
                while self._busy and not request.done:
                    self._changed.wait()
                if request.done:
                    return
                for queued in dict.fromkeys([request, *self._waiting]):
                    if not queued.done and queued.kind == request.kind and len(queued.batch.table) <= capacity:
                        passes.append(queued)
                        capacity -= len(queued.batch.table)
                self._busy = True
            run_all(passes)
            for queued in passes:
                queued.done = True
        finally:
            with self._lock:
                self._waiting = [queued for queued in self._waiting if queued is not request]
                if passes:
                    self._busy = False
                    if self._waiting:
                        self._changed.notify_all()
