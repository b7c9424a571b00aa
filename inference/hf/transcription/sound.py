"""Decodes sound files with PyAV, a piece at a time, so that memory does not grow with their length."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

File = str | os.PathLike[str] | bytes
"""A path, or the contents of a file."""

MIN_RATE, MAX_RATE = 1_000, 768_000
_MIN_GAP_SECONDS = 0.08  # Timestamps are rounded, and waver.
_GAPLESS_FORMATS = ("flac", "ogg")  # FFmpeg skips their damaged parts without a word.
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
    start, seconds = None, 0.0
    with _open(file) as stream:
        time_base = float(stream.time_base)
        for packet in stream.container.demux(stream):
            if packet.pts is not None:  # Gaps count too.
                start = packet.pts if start is None else start
                seconds = max(seconds, (packet.pts - start) * time_base)
            seconds += max(packet.duration or 0, 0) * time_base
            _check_length(file, seconds, max_seconds)
    return seconds


def pieces(file: File, rate: int, max_seconds: float = math.inf) -> Iterator[np.ndarray]:
    """Yield the file's sound as mono fp32 samples at `rate` Hz. Refuse a file that is too long before any of them."""
    if max_seconds < math.inf:
        duration(file, max_seconds)
    count = 0
    with _open(file) as stream:
        for samples in _resampled(file, stream, rate):
            count += len(samples)
            _check_length(file, count / rate, max_seconds)  # The packets may have understated their lengths.
            if not np.isfinite(samples).all():
                raise ValueError(f"{_name(file)} holds samples that are not finite")
            yield samples
    if not count:
        raise ValueError(f"{_name(file)} holds no sound")


def _resampled(file: File, stream: Any, rate: int) -> Iterator[np.ndarray]:
    start, seconds = None, 0.0
    # Recordings that were joined can differ in their rates and channels.
    for (file_rate, _, _), frames in groupby(_frames(stream), attrgetter("rate", "layout.name", "format.name")):
        if not MIN_RATE <= file_rate <= MAX_RATE:
            raise ValueError(
                f"{_name(file)} has a sample rate of {file_rate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}"
            )
        resampler = _av().AudioResampler("flt", rate=rate)
        for frame in frames:
            start = frame.time if start is None else start
            if frame.time is not None and (gap := frame.time - start - seconds) > _MIN_GAP_SECONDS:
                if stream.container.format.name in _GAPLESS_FORMATS:
                    raise ValueError(f"{_name(file)} is damaged: sound is missing after {seconds:.1f} seconds")
                # A recording of a call may leave its pauses out. Filling them keeps the later times right.
                size, seconds = round(gap * rate), seconds + gap
                yield from (np.zeros(min(size - done, rate), np.float32) for done in range(0, size, rate))
            seconds += frame.samples / file_rate
            yield from map(_mono, resampler.resample(frame))
        yield from map(_mono, resampler.resample(None))


def _frames(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except _av().InvalidDataError:
            # MP3 files often have padding at the end, or tags in the middle where two were joined.
            if bytes(packet).strip(b"\0")[:3] not in (b"", b"ID3", b"TAG") or stream.container.format.name != "mp3":
                raise


def _mono(frame: Any) -> np.ndarray:
    return frame.to_ndarray().reshape(frame.samples, -1).mean(1)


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
    if seconds > max_seconds + 0.5:  # Encoders pad the end.
        raise ValueError(f"{_name(file)} is longer than the limit of {max_seconds:,g} seconds")


def _name(file: File) -> str:
    return "The file" if isinstance(file, bytes) else os.fspath(file)


def _av() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise ValueError("Sound files need PyAV: pip install 'fused-inference[media]'") from None
    return av
