"""A model reads a recording one window at a time, and says where the next window begins."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from .transcript import Segment, Transcript, Word


@dataclass(frozen=True)
class Options:
    language: str | None = None
    prompt_ids: tuple[int, ...] = ()
    temperature: float = 0.0
    words: bool = False


@dataclass(frozen=True)
class Window:
    samples: np.ndarray
    start: int
    """The index of its first sample in the recording."""
    is_last: bool
    """Whether it reaches the end of the recording."""
    options: Options


@dataclass(frozen=True)
class Reading:
    """What a model found in one window."""

    segments: list[Segment]
    words: list[Word]
    language: str | None
    advance: int
    """The number of samples from this window's start to the next one's."""


class Reader(Protocol):
    rate: int
    window_size: int
    """In samples."""

    def options(self, language: str | None, prompt: str | None, temperature: float, words: bool) -> Options:
        """Check what a caller asks for. Any thread may call this."""

    def read(self, window: Window, pause: Callable[[], None]) -> Reading:
        """Run the model, and call `pause` between its steps."""


class Recording:
    """A transcription under way. Call `next_window`, have the model read it, and `add` the result, until it ends.

    It holds only one window of sound, and never runs the model, so the two may work on different threads."""

    def __init__(self, pieces: Iterator[np.ndarray], reader: Reader, options: Options) -> None:
        self._pieces, self._reader, self._options = pieces, reader, options
        self._samples, self._start = np.zeros(0, np.float32), 0
        self.transcript = Transcript(options.language, words=[] if options.words else None)

    def next_window(self) -> Window | None:
        size, pieces, count = self._reader.window_size, [self._samples], len(self._samples)
        while count <= size and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            count += len(piece)
        self._samples = np.concatenate(pieces)
        self.transcript.duration = (self._start + count) / self._reader.rate
        return Window(self._samples[:size], self._start, count <= size, self._options) if count else None

    def add(self, reading: Reading) -> None:
        self._samples, self._start = self._samples[reading.advance :], self._start + reading.advance
        self.transcript.segments += reading.segments
        if self.transcript.words is not None:
            self.transcript.words += reading.words
        if reading.segments or self._options.language is None:
            self.transcript.language = reading.language
        if reading.segments:  # The first window with speech settles the language.
            self._options = replace(self._options, language=reading.language)


def compression_ratio(text: str) -> float:
    """Return how many times smaller the text gets when compressed. A high ratio means that it repeats itself."""
    return len(text.encode()) / len(zlib.compress(text.encode()))
