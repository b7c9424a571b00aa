"""Decodes sound files with PyAV, a piece at a time, so that memory does not grow with their length."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import Any

import numpy as np

File = str | os.PathLike[str] | bytes
"""A path, or the contents of a file."""

MIN_RATE, MAX_RATE = 1_000, 768_000
_OPTIONS = {
    # FFmpeg also knows playlists, which name other files and URLs. It may neither read those nor open anything.
    "format_whitelist": "wav,w64,mp3,mov,aac,ogg,flac,matroska,aiff,caf,asf,amr,mpeg",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # Opening a file would otherwise decode its cover art, or its video's first frames.
}


def read(file: File, rate: int, seconds: float = math.inf) -> np.ndarray:
    """Return mono fp32 samples at `rate` Hz, for the whole file or its first `seconds`."""
    kept, count = [], 0
    for piece in pieces(file, rate):
        kept.append(piece)
        if (count := count + len(piece)) >= seconds * rate:
            break
    return np.concatenate(kept)[: int(min(count, seconds * rate))]


def duration(file: File, max_seconds: float = math.inf) -> float:
    """Return about how many seconds the file lasts, without decoding it. Headers often lack that, or are wrong."""
    seconds = 0.0
    with _open(file) as stream:
        time_base = float(stream.time_base)
        for packet in stream.container.demux(stream):
            seconds += max(packet.duration or 0, 0) * time_base
            _check_length(file, seconds, max_seconds)
    return seconds


def pieces(file: File, rate: int, max_seconds: float = math.inf) -> Iterator[np.ndarray]:
    """Yield the file's sound as mono fp32 samples at `rate` Hz. Refuse a file that is too long before any of them."""
    if max_seconds < math.inf:
        duration(file, max_seconds)
    count = 0
    with _open(file) as stream:
        for frame in _resampled(file, stream, rate):
            samples = frame.to_ndarray().reshape(frame.samples, -1).mean(1)
            count += len(samples)
            _check_length(file, count / rate, max_seconds + 1)  # Its packets may have understated their lengths.
            if not np.isfinite(samples).all():
                raise ValueError(f"{_name(file)} holds samples that are not finite")
            yield samples
    if not count:
        raise ValueError(f"{_name(file)} holds no sound")


def _resampled(file: File, stream: Any, rate: int) -> Iterator[Any]:
    # Recordings that were joined can differ in their rates and channels.
    parts = groupby(stream.container.decode(stream), lambda frame: (frame.rate, frame.layout.name, frame.format.name))
    for (file_rate, _, _), frames in parts:
        if not MIN_RATE <= file_rate <= MAX_RATE:
            raise ValueError(
                f"{_name(file)} has a sample rate of {file_rate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}"
            )
        resampler = _av().AudioResampler("flt", rate=rate)
        for frame in chain(frames, [None]):
            yield from resampler.resample(frame)


@contextmanager
def _open(file: File) -> Iterator[Any]:
    """Yield the file's first audio stream. FFmpeg gets an open file and never a name, which could be a URL."""
    av, problem = _av(), "is not WAV, MP3, M4A, Ogg, FLAC or WebM sound, or is damaged"
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as opened:
        if not opened.read(1):
            raise ValueError(f"{_name(file)} is empty")
        opened.seek(0)
        try:
            with av.open(opened, "r", options=_OPTIONS) as container:
                if not container.streams.audio:
                    raise ValueError(f"{_name(file)} has no audio track")
                problem = "is damaged"
                yield container.streams.audio[0]
        except av.FFmpegError as error:
            raise ValueError(f"{_name(file)} {problem}: {error.strerror}") from None


def _check_length(file: File, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise ValueError(f"{_name(file)} is longer than the limit of {max_seconds:,g} seconds")


def _name(file: File) -> str:
    return "The file" if isinstance(file, bytes) else os.fspath(file)


def _av() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise ValueError("Sound files need PyAV: pip install 'fused-inference[media]'") from None
    return av
