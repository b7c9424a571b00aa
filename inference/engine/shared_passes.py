"""Small forwards from several threads go through the model together, and so read the weights once."""

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from ..batching.packing import Batch


@dataclass(eq=False)
class Pass:
    """A forward that keeps no cache."""

    batch: Batch
    result: torch.Tensor
    kind: Hashable
    """Only passes of one kind can share a step."""
    done: bool = False


class PassQueue:
    """Nobody waits for company: those that arrive during one step make up the next."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._changed, self._busy, self._process = threading.Condition(), False, os.getpid()
        self._waiting: list[Pass] = []

    def run(self, own: Pass, room: int, run_all: Callable[[list[Pass]], None]) -> None:
        """If `run_all` fails, the other passes that it was given are tried again by their own threads."""
        if self._process != os.getpid():  # A forked child has none of the other threads.
            self._reset()
        passes: list[Pass] = []
        try:
            with self._changed:
                self._waiting.append(own)
                while self._busy and not own.done:
                    self._changed.wait()
                if own.done:
                    return
                for each in dict.fromkeys([own, *self._waiting]):
                    if not each.done and each.kind == own.kind and len(each.batch.table) <= room:
                        passes.append(each)
                        room -= len(each.batch.table)
                self._busy = True
            run_all(passes)
            for each in passes:
                each.done = True
        finally:
            with self._changed:
                self._waiting = [each for each in self._waiting if each is not own]
                if passes:
                    self._busy = False
                    self._changed.notify_all()
