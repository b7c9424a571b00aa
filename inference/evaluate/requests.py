"""Turns users' passages, audio files and images into the inputs of an encoder-decoder or a vision model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..hf import images
from ..hf.checkpoint import Checkpoint
from ..hf.inputs import Request
from ..hf.transcription import sound
from .texts import CHARACTERS_PER_TOKEN


def from_passages(checkpoint: Checkpoint, passages: Sequence[str], length: int, **options: Any) -> list[Request]:
    """Return one request for each passage, truncated to `length` tokens."""
    options |= {"truncation": True, "max_length": length, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(checkpoint.tokenizer(text[: length * CHARACTERS_PER_TOKEN], **options)) for text in passages]


def from_audio(checkpoint: Checkpoint, paths: Sequence[Path], max_windows: int) -> list[Request]:
    """Return one request for each of the first `max_windows` windows of audio.
    A window is as long as the encoder's input: 30 seconds in Whisper."""
    extract = getattr(checkpoint.processor, "feature_extractor", checkpoint.processor)
    rate, window_size, requests = extract.sampling_rate, extract.n_samples, list[Request]()
    for path in paths:
        if remaining := max_windows - len(requests):
            samples = sound.read(path, rate, remaining * window_size / rate)
            windows = (samples[start : start + window_size] for start in range(0, len(samples), window_size))
            requests += [dict(extract(window, sampling_rate=rate, return_tensors="pt")) for window in windows]
    return requests


def from_images(checkpoint: Checkpoint, paths: Sequence[Path]) -> list[Request]:
    process = getattr(checkpoint.processor, "image_processor", checkpoint.processor)
    return [dict(process(images.from_file(path), return_tensors="pt")) for path in paths]
