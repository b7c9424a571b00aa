"""Run one engine's cells in a worker process, with a timeout for each cell."""

import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .catalog import ACCURACY, ENGINES, MODELS
from .results import Cell, Record
from .workspace import Workspace

LOAD_SECONDS = 300  # generous, since a first `init_inference` builds the kernels


def cell_timeout(cell: Cell) -> float:
    """Return a cell's timeout in seconds. Scoring speech gets longer, as it takes a whole call for each window."""
    return ENGINES[cell.engine].timeout * (5 if (MODELS[cell.model].kind, cell.task) == ("speech", ACCURACY) else 1)


@dataclass(frozen=True)
class Supervisor:
    workspace: Workspace
    scratch: Path
    log: Path
    threads: int
    patience: float  # multiplies every timeout
    deadline: float  # of the whole run, on time.monotonic's clock

    def run(self, cells: list[Cell]) -> Iterator[tuple[Cell, Record]]:
        """Yield results as they arrive, until the deadline. A worker that times out or dies is replaced."""
        pending = list(cells)
        while pending and time.monotonic() < self.deadline:
            with self.worker(pending) as process:
                try:
                    while pending:
                        record = self.receive(process, LOAD_SECONDS * self.patience)
                        start = time.monotonic()
                        if record["status"] == "loaded":
                            record = self.receive(process, cell_timeout(pending[0]) * self.patience)
                        yield pending.pop(0), record | {"seconds": round(time.monotonic() - start, 1)}
                except TimeoutError as error:
                    if time.monotonic() < self.deadline:
                        yield pending.pop(0), {"status": "timeout", "detail": str(error)}
                except EOFError:
                    yield pending.pop(0), {"status": "failed", "detail": f"the worker exited with {process.wait()}"}

    @contextmanager
    def worker(self, cells: list[Cell]) -> Iterator[subprocess.Popen[bytes]]:
        engine = ENGINES[cells[0].engine]
        job = {
            "engine": engine.name,
            "cells": [(cell.model, cell.format, cell.task) for cell in cells],
            "root": str(self.workspace.root),
            "scratch": str(self.scratch),
            "threads": self.threads,
        }
        command = [self.workspace.python(engine.exported), "-m", "peers.worker", json.dumps(job)]
        environ = self.workspace.environ(engine.exported)
        with (
            self.log.open("ab") as log,
            # Unbuffered, so that select sees every line; in a group of its own, so that its compilers end with it.
            subprocess.Popen(
                command, env=environ, stdout=subprocess.PIPE, stderr=log, bufsize=0, start_new_session=True
            ) as process,
        ):
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def receive(self, process: subprocess.Popen[bytes], seconds: float) -> Record:
        assert process.stdout is not None
        if not select.select([process.stdout], [], [], max(0, min(seconds, self.deadline - time.monotonic())))[0]:
            raise TimeoutError(f"over {seconds:.0f} s")
        line = process.stdout.readline()
        if not line:
            raise EOFError
        return json.loads(line)
