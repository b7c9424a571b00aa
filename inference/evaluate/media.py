"""Reads users' image files, with the libraries of the `media` extra."""

from importlib import import_module
from pathlib import Path
from typing import Any


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"Sound and images need {error.name}: pip install 'fused-inference[media]'") from None


def image(path: Path) -> Any:
    """Return the image in RGB with its EXIF rotation applied, as transformers' pipelines read it."""
    pillow = library("PIL.Image")
    with path.open("rb") as file:
        try:
            return library("PIL.ImageOps").exif_transpose(pillow.open(file)).convert("RGB")
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            cause = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise ValueError(f"{path} cannot be read as an image: {cause}") from None
