"""The inputs of the workloads: real text, photographs and synthetic speech. Every engine gets the same ones."""

import random
import shutil
import subprocess
import wave
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import transformers

from inference.bench import tasks
from inference.cached import cached_property
from inference.evaluate import texts
from inference.hf.transcription import sound

from .adapters.base import SAMPLE_RATE
from .photographs import photographs
from .records import Model

_MAX_WORDS = 60_000


def read_words(path: Path | None) -> list[str]:
    """Return the words of a text file, or else those of the language reference that comes with Python."""
    words = " ".join(texts.passages(path) if path else topics.values()).split()[:_MAX_WORDS]
    if len(words) < _MAX_WORDS // 10:
        raise SystemExit(f"{path} has {len(words):,} words, and the workloads need {_MAX_WORDS // 10:,}")
    return words


class Inputs:
    def __init__(self, model: Model, words: list[str], scratch: Path) -> None:
        self.model, self._words, self._scratch = model, words, scratch

    @cached_property
    def _processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.model.hub_id)

    def tokens(self, rows: int, length: int) -> np.ndarray:
        """Return consecutive passages as token ids, `[rows, length]`, with the model's special tokens."""
        passages = [" ".join(self._words[row * length : (row + 1) * length]) for row in range(rows)]
        return self._processor(passages, truncation=True, max_length=length, return_tensors="np").input_ids

    def batch(self, rows: int, length: int) -> dict[str, np.ndarray]:
        """Return an encoder's keyword arguments. `length` is in tokens, or in seconds of speech."""
        if self.model.kind == "vision":
            return dict(self._processor(self.images(rows), return_tensors="np"))
        if self.model.kind in ("speech", "ctc"):
            samples = [sound.read(self.speech(length), SAMPLE_RATE)] * rows
            return dict(self._processor.feature_extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="np"))
        ids = self.tokens(rows, length)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def texts(self, count: int, min_words: int, max_words: int) -> list[str]:
        """Return passages whose lengths are uniform on a logarithmic scale."""
        rng = random.Random(count)
        lengths = [round(min_words * (max_words / min_words) ** rng.random()) for _ in range(count)]
        starts = [rng.randrange(len(self._words) - max_words) for _ in range(count)]
        return [" ".join(self._words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]

    def text_file(self, count: int) -> Path:
        (path := self._scratch / "texts.txt").write_text("\n".join(self.texts(count, 3, 150)), encoding="utf-8")
        return path

    def questions(self, *task_names: str) -> list[str]:
        return [prompt for name in task_names for prompt in tasks.prompts()[name]]

    def images(self, count: int) -> list[np.ndarray]:
        return photographs(count, seed=0)

    def speech(self, seconds: int) -> Path:
        """Return a mono 16-bit WAV file in which espeak-ng reads plain prose for this long."""
        if not shutil.which("espeak-ng"):
            raise SystemExit("The speech workloads need espeak-ng")
        whole, path = self._scratch / "speech.wav", self._scratch / f"speech-{seconds}.wav"
        prose = " ".join(texts.BUILT_IN_TEXT.read_text(encoding="utf-8").split()[: 4 * seconds])
        subprocess.run(["espeak-ng", "-v", "en-us", "-w", whole, "--stdin"], input=prose.encode(), check=True)
        with wave.open(str(path), "w") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes(
                (sound.read(whole, SAMPLE_RATE, seconds).clip(-1, 1) * (2**15 - 1)).astype("<i2").tobytes()
            )
        return path
