"""Reads users' images, from files and from data URLs. Nothing is ever fetched."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from .chat_messages import Message

MAX_PIXELS = 52_000_000
"""For one image, and for all those of a conversation together. A phone's photo of 50 megapixels fits."""
MAX_ASPECT_RATIO = 200
MAX_IMAGES = 32
URL_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def from_file(path: Path) -> Any:
    """Return the image upright and in 8-bit RGB, on white where it is transparent, or an animation's first frame."""
    with path.open("rb") as file:
        return _decode(_open(file, str(path), formats=None), str(path))


def from_data_url(url: str) -> Any:
    """Return the image of a base64 data URL, as `from_file` would."""
    return _decode(_open_url(url, "The image"), "The image")


def read_message_images(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with an image part for each of OpenAI's `image_url` parts.

    All the limits are checked before any image is decoded.
    """
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    urls = [part["image_url"]["url"] for content in contents for part in content if part["type"] == "image_url"]
    if len(urls) > MAX_IMAGES:
        raise ValueError(f"The messages have {len(urls):,} images, and the limit is {MAX_IMAGES}")
    opened = {f"Image {number}": _open_url(url, f"Image {number}") for number, url in enumerate(urls, 1)}
    if (pixels := sum(image.width * image.height for image in opened.values())) > MAX_PIXELS:
        raise ValueError(f"The images have {pixels:,} pixels in all, and the limit is {MAX_PIXELS:,}")
    images = (_decode(image, name) for name, image in opened.items())

    def read(part: dict[str, Any]) -> dict[str, Any]:
        return {"type": "image", "image": next(images)} if part["type"] == "image_url" else part

    return [
        message | {"content": [read(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _open_url(url: str, name: str) -> Any:
    if not (header := _DATA_URL.match(url)):
        raise ValueError(f"{name} is not a data URL, and no other is fetched: send data:image/png;base64,...")
    try:
        data = base64.b64decode("".join(url[header.end() :].split()), validate=True)
    except ValueError as error:
        raise ValueError(f"{name} is not valid base64: {error}") from None
    return _open(io.BytesIO(data), name, URL_FORMATS)


def _open(file: IO[bytes], name: str, formats: tuple[str, ...] | None) -> Any:
    """Read the header alone, and check the image's size."""
    try:
        from PIL import Image
    except ModuleNotFoundError:
        raise ValueError("Images need Pillow: pip install 'fused-inference[media]'") from None

    with _reading(name):
        try:
            image = Image.open(file, formats=formats)
        except Image.UnidentifiedImageError:
            raise ValueError(
                f"its format is not one of {', '.join(formats)}" if formats else "its format is unknown"
            ) from None
        except Image.DecompressionBombError:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels") from None
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{name} has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"{name} has {width:,} x {height:,} pixels, and the aspect ratio's limit is {MAX_ASPECT_RATIO}"
        )
    return image


def _decode(image: Any, name: str) -> Any:
    from PIL import Image, ImageOps

    with _reading(name):
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit gray, and not scale it.
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if not {"A", "a"} & set(image.getbands()) and "transparency" not in image.info:
            return image.convert("RGB")
        image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file.
        raise ValueError(f"{name} cannot be read as an image: {error}") from None
