"""From users' passages, sound files and images to the inputs of an encoder-decoder or a vision model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..hf.checkpoint import Checkpoint
from ..hf.inputs import Request
from . import media
from .texts import CHARACTERS_PER_TOKEN


def of_passages(checkpoint: Checkpoint, passages: Sequence[str], length: int, **options: Any) -> list[Request]:
    """One for each, cut at `length` tokens."""
    options |= {"truncation": True, "max_length": length, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(checkpoint.tokenizer(text[: length * CHARACTERS_PER_TOKEN], **options)) for text in passages]


def of_sounds(checkpoint: Checkpoint, paths: Sequence[Path], most: int) -> list[Request]:
    """One for each of the first `most` windows. A window is as long as the encoder's input: 30 seconds in Whisper."""
    extract = getattr(checkpoint.processor, "feature_extractor", checkpoint.processor)
    rate, size, requests = extract.sampling_rate, extract.n_samples, list[Request]()
    for path in paths:
        if room := most - len(requests):
            sound = media.sound(path, rate, room * size / rate)
            windows = (sound[at : at + size] for at in range(0, min(len(sound), room * size), size))
            requests += [dict(extract(window, sampling_rate=rate, return_tensors="pt")) for window in windows]
    return requests


def of_images(checkpoint: Checkpoint, paths: Sequence[Path]) -> list[Request]:
    process = getattr(checkpoint.processor, "image_processor", checkpoint.processor)
    return [dict(process(media.image(path), return_tensors="pt")) for path in paths]
