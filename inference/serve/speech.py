"""Runs a speech model for the server. A job is one window of a recording, so recordings take turns."""

from typing import Any

from ..hf.checkpoint import Checkpoint
from ..hf.transcription.transcriber import Transcriber
from ..hf.transcription.windows import Window
from ..system import cooperative
from .worker import Listeners, Service


class _Cancelled(Exception):
    """Ends the window that is being read."""


class Speech:
    """The part of a served model that transcribes, and its service. A job's listener is told its `Reading`."""

    tasks = ("transcribe",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = checkpoint.processor
        self.jobs: dict[int, Window] = {}

    def start(self, engine: Any) -> dict[type, Service]:
        self.transcriber = Transcriber(engine, self._processor)
        return {Window: self}

    def add(self, key: int, job: Window) -> None:
        self.jobs[key] = job

    def cancel(self, key: int, choice: int | None = None) -> None:
        del self.jobs[key]

    def step(self, listeners: Listeners) -> bool:
        key, window = next(iter(self.jobs.items()))

        def pause() -> None:
            cooperative.pause()
            if key not in self.jobs:
                raise _Cancelled

        try:
            listeners.tell(key, self.transcriber.reader.read(window, pause))
        except Exception as error:  # Nobody listens to a job that was cancelled.
            listeners.tell(key, error)
        self.jobs.pop(key, None)
        return True
