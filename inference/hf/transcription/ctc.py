"""Models with a CTC head, such as wav2vec2, HuBERT and Parakeet, which name a token or a blank for each frame.

Windows overlap, since a model hears badly near their edges. Each hands over to the next in a gap between two words."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from .transcript import Segment, Word
from .windows import Options, Reading, Window, compression_ratio

_WINDOW_SECONDS, _MARGIN_SECONDS = 30, 3
_MIN_SECONDS = 0.1  # The convolutions need a few frames.
_PAUSE_SECONDS, _MAX_SEGMENT_SECONDS = 0.5, 7.0


@dataclass
class _Span:
    """The tokens of one word, and the frames from its first to past its last."""

    tokens: list[int]
    start: int
    end: int


class CtcReader:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._extract, self._tokenizer = model, processor.feature_extractor, processor.tokenizer
        self.rate = self._extract.sampling_rate
        self.window_size = _WINDOW_SECONDS * self.rate
        config = getattr(model.config, "encoder_config", model.config)
        stride = getattr(config, "subsampling_factor", None) or getattr(config, "inputs_to_logits_ratio", None)
        if stride is None or (model.main_input_name != "input_values" and not hasattr(self._extract, "hop_length")):
            raise ValueError(f"The frame rate of {type(model).__name__} is unknown: use transformers' pipeline")
        self._frame_size = stride * getattr(self._extract, "hop_length", 1)

    def options(self, language: str | None, prompt: str | None, temperature: float, words: bool) -> Options:
        """The language is only passed on to the transcript. Clients often send one, and the model has no choice."""
        if prompt or temperature:
            raise ValueError(f"'{'prompt' if prompt else 'temperature'}' is for Whisper: a CTC model cannot use it")
        return Options(language or None, words=words)

    def read(self, window: Window, pause: Callable[[], None]) -> Reading:
        model, size = self._model, len(window.samples)
        samples = np.pad(window.samples, (0, max(int(_MIN_SECONDS * self.rate) - size, 0)))
        features = self._extract(samples, sampling_rate=self.rate, return_tensors="pt").to(model.device, model.dtype)
        logprobs, tokens = model(**features).logits[0].float().log_softmax(1).max(1)
        if not logprobs.isfinite().all():
            raise FloatingPointError("The model's scores are not finite")

        # A word belongs to the window that has its middle between the two handovers.
        margin, spans = _MARGIN_SECONDS * self.rate // self._frame_size, list(self._spans(tokens.tolist()))
        first = margin if window.start else 0
        last = len(tokens) if window.is_last else _handover(spans, len(tokens) - margin, margin // 3)
        spans = [span for span in spans if first <= (span.start + span.end) / 2 < last]

        def clock(frame: int) -> float:
            return round((window.start + min(frame * self._frame_size, size)) / self.rate, 3)

        segments, words = [], []
        for phrase in self._phrases(spans):
            found = [Word(self._text(span.tokens), clock(span.start), clock(span.end)) for span in phrase]
            text, ids = "".join(" " + word.word for word in found), [token for span in phrase for token in span.tokens]
            scores = 0.0, float(logprobs[first:last].mean()), compression_ratio(text), 0.0
            segments.append(Segment(found[0].start, found[-1].end, text, ids, 100 * window.start // self.rate, *scores))
            words += found
        advance = size if window.is_last else (last - margin) * self._frame_size
        return Reading(segments, words, window.options.language, advance)

    def _spans(self, frames: list[int]) -> Iterator[_Span]:
        """Merge repeated tokens, drop blanks, and cut at word delimiters or before SentencePiece's leading spaces."""
        delimiter, end = getattr(self._tokenizer, "word_delimiter_token_id", None), 0
        span = _Span([], 0, 0)
        for token, run in groupby(frames):
            start, end = end, end + len(list(run))
            if token == self._tokenizer.pad_token_id:
                continue
            if token == delimiter or self._tokenizer.convert_ids_to_tokens(token).startswith("▁"):
                yield from [span] if self._text(span.tokens) else []
                span = _Span([], 0, 0)
            if token != delimiter:
                span = _Span([*span.tokens, token], span.start if span.tokens else start, end)
        yield from [span] if self._text(span.tokens) else []

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, group_tokens=False, skip_special_tokens=True).strip()

    def _phrases(self, spans: list[_Span]) -> list[list[_Span]]:
        """Group words into subtitles, which end at a pause or when they grow long."""
        phrases: list[list[_Span]] = []
        frame_rate = self.rate / self._frame_size
        for span in spans:
            if (
                not phrases
                or span.start - phrases[-1][-1].end > _PAUSE_SECONDS * frame_rate
                or span.end - phrases[-1][0].start > _MAX_SEGMENT_SECONDS * frame_rate
            ):
                phrases.append([])
            phrases[-1].append(span)
        return phrases


def _handover(spans: list[_Span], latest: int, reach: int) -> int:
    """Return the frame that is farthest from any word's middle, among the `reach` frames up to `latest`. The next
    window may place a word slightly differently, and must still find it on the same side."""
    middles = [(span.start + span.end) / 2 for span in spans] or [0]
    return max(range(latest - reach, latest + 1), key=lambda frame: min(abs(frame - middle) for middle in middles))
