"""The entry point for Python, the `transcribe` command and the server."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...engine import InferenceEngine
from ..loading.model_classes import kind_of
from . import sound
from .ctc import CtcReader
from .transcript import Transcript
from .whisper import WhisperReader
from .windows import Options, Reader, Recording

MAX_SECONDS = 24 * 3600
MIN_TEMPERATURE = 0.01  # Dividing by less can overflow the scores.


class Transcriber:
    """Transcribes recordings of any length, with Whisper or a CTC model such as wav2vec2, HuBERT or Parakeet."""

    def __init__(self, model: Any, processor: Any) -> None:
        """`model` is an engine or a transformers model, and `processor` is what `AutoProcessor` loads for it."""
        model = model.module if isinstance(model, InferenceEngine) else model
        if (kind := kind_of(type(model), model.config)) not in ("speech", "ctc"):
            raise ValueError(f"Transcription needs Whisper or a model with a CTC head, not a {type(model).__name__}")
        if not (hasattr(processor, "feature_extractor") and hasattr(processor, "tokenizer")):
            raise ValueError("Transcription needs a processor with both a feature extractor and a tokenizer")
        self.reader: Reader = (WhisperReader if kind == "speech" else CtcReader)(model, processor)

    @torch.no_grad()
    def transcribe(
        self,
        audio: sound.File | np.ndarray,
        *,
        language: str | None = None,
        prompt: str | None = None,
        temperature: float = 0.0,
        words: bool = False,
        max_seconds: float = MAX_SECONDS,
    ) -> Transcript:
        """Transcribe a path, the bytes of a file, or mono float samples at the model's rate.

        Whisper detects the `language` if there is none, and reads the `prompt` as text that came before. At a
        `temperature` of 0 it tries higher ones where a result looks wrong. `words` adds the time of each word. A file
        that is longer than `max_seconds` is refused."""
        recording = self.start(audio, self.check(language, prompt, temperature, words), max_seconds)
        while (window := recording.next_window()) is not None:
            recording.add(self.reader.read(window, lambda: None))
        return recording.transcript

    def check(
        self, language: str | None = None, prompt: str | None = None, temperature: float = 0.0, words: bool = False
    ) -> Options:
        """Return the options in the model's terms, or raise ValueError for one that it cannot follow."""
        if not 0 <= temperature <= 1:
            raise ValueError(f"'temperature' must be from 0 to 1, not {temperature}")
        return self.reader.options(language, prompt, temperature and max(float(temperature), MIN_TEMPERATURE), words)

    def start(self, audio: sound.File | np.ndarray, options: Options, max_seconds: float) -> Recording:
        """Begin a transcription whose windows the caller passes to `reader`. The file is not opened yet."""
        if isinstance(audio, np.ndarray):
            return Recording(_slices(audio, self.reader.rate), self.reader, options)
        return Recording(sound.pieces(audio, self.reader.rate, max_seconds), self.reader, options)


def _slices(samples: np.ndarray, size: int) -> Iterator[np.ndarray]:
    if samples.ndim != 1 or samples.dtype.kind != "f" or not len(samples) or not np.isfinite(samples).all():
        raise ValueError("Samples must be a non-empty array of finite floats with one dimension")
    return (samples[start : start + size].astype(np.float32) for start in range(0, len(samples), size))
