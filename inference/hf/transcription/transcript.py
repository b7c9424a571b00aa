"""What was said and when, and OpenAI's formats for it."""

import html
import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from transformers.models.whisper.tokenization_whisper import LANGUAGES

Format = Literal["json", "text", "srt", "vtt", "verbose_json"]
FORMATS: tuple[Format, ...] = get_args(Format)


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """A phrase, with OpenAI's fields. Times are seconds from the start of the recording."""

    start: float
    end: float
    text: str
    """It begins with a space in languages that have them."""
    tokens: list[int]
    # The rest describe the window that the segment was found in.
    seek: int
    """The window's start, in hundredths of a second."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class Transcript:
    language: str | None = None
    """A code such as "en", or None if the model does not tell."""
    duration: float = 0.0
    segments: list[Segment] = field(default_factory=list)
    words: list[Word] | None = None
    """None unless word times were asked for."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def to_dict(self) -> dict[str, Any]:
        """Return OpenAI's `verbose_json` object, which spells the language out."""
        return {
            "task": "transcribe",
            "language": LANGUAGES.get(self.language, self.language or "unknown"),
            "duration": self.duration,
            "text": self.text,
            "segments": [{"id": index} | asdict(segment) for index, segment in enumerate(self.segments)],
        } | ({} if self.words is None else {"words": list(map(asdict, self.words))})

    def render(self, format: Format) -> str:
        match format:
            case "json":
                return json.dumps({"text": self.text}, ensure_ascii=False)
            case "verbose_json":
                return json.dumps(self.to_dict(), ensure_ascii=False)
            case "text":
                return self.text + "\n"
            case "srt":
                cues = (_times(segment, ",") + _srt_text(segment.text) for segment in self.segments)
                return "".join(f"{number}\n{cue}\n\n" for number, cue in enumerate(cues, 1))
            case "vtt":
                cues = (_times(segment, ".") + _vtt_text(segment.text) for segment in self.segments)
                return "WEBVTT\n\n" + "".join(f"{cue}\n\n" for cue in cues)
        raise ValueError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}")


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{decimal_mark}{ms % 1000:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}\n"


def _vtt_text(text: str) -> str:
    """Return one line, since a blank one would end the cue."""
    return html.escape(" ".join(text.split()), quote=False)


def _srt_text(text: str) -> str:
    """SRT has no escapes, so an invisible word joiner breaks up what players would read as times or markup."""
    line = " ".join(text.split())
    return line.replace("-->", "--\u2060>").replace("<", "<\u2060").replace("{", "{\u2060")
