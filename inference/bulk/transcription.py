"""Transcribes the sound files that the rows of an input name."""

from pathlib import Path
from typing import Any

import torch

from ..config import InferenceConfig
from ..hf.checkpoint import Checkpoint
from ..hf.transcription import sound
from ..hf.transcription.transcriber import MAX_SECONDS, Transcriber
from ..hf.transcription.transcript import Format, Transcript
from ..hf.transcription.windows import Options
from .formats import Fields
from .job import Finish, Result, ShowProgress, Texts

_COLUMNS = {"verbose_json": ["text", "language", "duration", "segments"], "srt": ["srt"], "vtt": ["vtt"]}


class Transcription:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: InferenceConfig,
        folder: Path,
        format: Format,
        suffix: str | None,
        **options: Any,
    ) -> None:
        """Paths are relative to `folder`. With a `suffix`, each result is a file of its own, and otherwise it is some
        columns. `options` are those of `Transcriber.check`."""
        self._checkpoint, self._config, self._processor = checkpoint, config, checkpoint.processor
        self._folder, self._format, self._suffix, self._options = folder, format, suffix, options
        self.columns = _COLUMNS.get(format, ["text"]) + ["words"] * bool(options.get("words"))

    def run(self, texts: Texts, finish: Finish, show_progress: ShowProgress) -> None:
        transcriber = Transcriber(self._checkpoint.engine(self._config), self._processor)
        options = transcriber.check(**self._options)
        for number, name in texts:
            try:
                transcript = _transcribe(transcriber, self._folder / name, options, show_progress)
            except OSError as error:
                finish(number, OSError(f"{self._folder / name}: {error.strerror or error}"))
            except ValueError as error:
                finish(number, error)
            else:
                finish(number, Result(self._fields(Path(name), transcript)))

    def _fields(self, path: Path, transcript: Transcript) -> Fields:
        if self._suffix:
            return {"name": path.stem + self._suffix, "content": transcript.render(self._format)}
        if self._format in ("srt", "vtt"):
            return {self._format: transcript.render(self._format)}
        if self._format == "text":  # Each file takes one line.
            return {"text": " ".join(transcript.text.splitlines())}
        fields = transcript.to_dict()
        return {column: fields[column] for column in self.columns}


@torch.no_grad()
def _transcribe(transcriber: Transcriber, path: Path, options: Options, show_progress: ShowProgress) -> Transcript:
    samples = max(sound.duration(path, MAX_SECONDS) * transcriber.reader.rate, 1)
    recording = transcriber.start(path, options, MAX_SECONDS)
    while (window := recording.next_window()) is not None:
        show_progress(min(window.start / samples, 1))
        recording.add(transcriber.reader.read(window, lambda: None))
    return recording.transcript
