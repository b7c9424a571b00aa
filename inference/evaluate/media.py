"""Reads users' audio and image files, with the libraries of the `media` extra."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"Sound and images need {error.name}: pip install 'fused-inference[media]'") from None


def sound(path: Path, rate: int, seconds: float | None = None) -> np.ndarray:
    """Return mono fp32 samples at `rate` Hz, for the whole file or its first `seconds`."""
    soundfile = library("soundfile")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as opened:
            file_rate = opened.samplerate
            samples = opened.read(-1 if seconds is None else int(seconds * file_rate), "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} is not WAV, FLAC, Ogg or MP3 sound: {error.error_string}") from None
    samples = library("soxr").resample(samples.mean(1), file_rate, rate)
    if not len(samples) or not np.isfinite(samples).all():
        raise ValueError(f"{path} holds {'samples that are not finite' if len(samples) else 'no sound'}")
    return samples


def image(path: Path) -> Any:
    """Return the image in RGB with its EXIF rotation applied, as transformers' pipelines read it."""
    pillow = library("PIL.Image")
    with path.open("rb") as file:
        try:
            return library("PIL.ImageOps").exif_transpose(pillow.open(file)).convert("RGB")
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            cause = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise ValueError(f"{path} cannot be read as an image: {cause}") from None
