"""Images from files and data URLs."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from inference.hf import images

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def claiming(width, height):
    """Return a small PNG whose header claims this size."""
    data = saved(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def question(*urls):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": text}} for text in urls]}


def test_a_file_and_its_data_url_give_the_pixels_that_were_saved(tmp_path):
    for kind, options in ("PNG", {}), ("WEBP", {"lossless": True}), ("GIF", {}):
        (tmp_path / "image").write_bytes(data := saved(Image.fromarray(PIXELS), kind, **options))
        wrapped = "data:image/png;base64," + base64.encodebytes(data).decode()
        for image in images.from_file(tmp_path / "image"), *map(images.from_data_url, (url(data), wrapped)):
            assert np.array_equal(image, PIXELS)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(Image.fromarray(PIXELS), "JPEG", exif=exif)
    assert np.array_equal(images.from_data_url(url(data)), np.rot90(np.asarray(Image.open(io.BytesIO(data))), -1))


def test_transparency_is_white_and_sixteen_bits_are_scaled():
    def read(image, **options):
        return np.asarray(images.from_data_url(url(saved(image, **options))))[0].tolist()

    alpha = Image.fromarray(np.array([[[0, 0, 0, 0], [9, 8, 7, 255], [0, 0, 0, 128]]], np.uint8))
    assert read(alpha) == [[255] * 3, [9, 8, 7], [127] * 3]
    assert read(Image.fromarray(np.array([[0, 9]], np.uint8)).convert("P"), transparency=0) == [[255] * 3, [9] * 3]
    assert read(Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))) == [[0] * 3, [128] * 3, [255] * 3]


def test_image_urls_become_images_in_their_places():
    first, second = (url(saved(Image.new("L", (width, 1)))) for width in (1, 2))
    text = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    read = images.read_message_images([question(first), {"role": "assistant", "content": None}, text, question(second)])
    assert [message["content"][0]["image"].width for message in read[::3]] == [1, 2]
    assert read[1:3] == [{"role": "assistant", "content": None}, text]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        (["data:image/png;base64,a!"], "not valid base64"),
        ([url(saved(Image.fromarray(PIXELS), "TIFF"))], "not one of PNG, JPEG, WEBP, GIF"),
        ([url(claiming(1, 1)), url(claiming(10_000, 10_000))], "Image 2 has 10,000 x 10,000 pixels"),
        ([url(claiming(100_000, 100_000))], "more than 52,000,000 pixels"),
        ([url(claiming(1, 201))], "aspect ratio"),
        ([url(claiming(6000, 6000))] * 2, "72,000,000 pixels in all"),
        ([url(claiming(1, 1))] * 33, "33 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_checked_before_decoding(urls, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("An image was decoded"))
    with pytest.raises(ValueError, match=cause):
        images.read_message_images([question(*urls)])


def test_other_urls_and_damaged_images_are_refused(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := saved(Image.fromarray(PIXELS)))
    for other in path.as_uri(), str(path), "http:a.png":
        with pytest.raises(ValueError, match="not a data URL"):
            images.from_data_url(other)
    with pytest.raises(ValueError, match="cannot be read as an image"):
        images.from_data_url(url(data[:80]))
