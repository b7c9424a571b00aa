"""Commands and scripts, each run in a fresh Python process, with their files in the page cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from inference.bench import timer

from ..records import Setup
from .base import Adapter


class Engine(Adapter):
    """The config has Python's `arguments`, where {model}, {input} and {scratch} stand for paths. With `packed`, the
    model is a packed folder."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._scratch, self._model, self._peak_megabytes = tempfile.TemporaryDirectory(), setup.checkpoint, 0.0
        if setup.config.get("packed"):
            self._model = str(Path(self._scratch.name, "packed"))
            options = ["--model", setup.checkpoint, "--dtype", setup.format, "--out", self._model]
            subprocess.run([sys.executable, "-m", "inference", "pack", *options], check=True)

    def close(self) -> None:
        self._scratch.cleanup()

    def first_output(self, path: Path | None = None) -> timer.Seconds:
        """Run the process to its end, and return the time until it printed anything or ended."""
        with tempfile.TemporaryDirectory() as scratch:
            paths = {"model": self._model, "input": path, "scratch": scratch}
            command = [sys.executable, *(word.format_map(paths) for word in self.setup.config["arguments"])]
            start, process = timer.now(), subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)
            with process.stdout or open(os.devnull) as output:
                output.read(1)
                seconds = timer.now() - start
                output.read()
            _, status, usage = os.wait4(process.pid, 0)
        process.returncode, self._peak_megabytes = os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024 / 1e6
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return timer.Seconds(seconds)

    def peak_megabytes(self) -> float:
        """Return the most resident memory of the last run."""
        if not self._peak_megabytes:
            self.first_output()
        return self._peak_megabytes
