"""Whisper's long-form algorithm, as in section 4.5 of its paper: each window begins where the last whole segment ended,
an attempt that looks wrong is repeated at a higher temperature, and silence is skipped.

transformers' `generate` decodes each window. It could also walk through the recording, but it would hold all the sound
and every token's scores until the end, and could not give way to another recording."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE, _combine_tokens_into_words

from .transcript import Segment, Word
from .windows import Options, Reading, Window, compression_ratio

MAX_PROMPT_CHARACTERS = 10_000
_SILENCE = 1e-4  # Whisper makes up words for a window with no sample above this.
# OpenAI's values.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION_RATIO, _MIN_LOGPROB, _MAX_NO_SPEECH_PROB = 2.4, -1.0, 0.6


@dataclass(frozen=True)
class _Attempt:
    segments: list[dict[str, Any]]
    """As `generate` returns them, with times from the window's start."""
    temperature: float
    avg_logprob: float
    compression_ratio: float


class WhisperReader:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._extract, self._tokenizer = model, processor.feature_extractor, processor.tokenizer
        self.rate, self.window_size = self._extract.sampling_rate, self._extract.n_samples
        self._config = config = model.generation_config
        if getattr(config, "no_timestamps_token_id", None) is None:
            raise ValueError("The model's generation config lacks Whisper's token ids: copy that of its base model")
        self._is_multilingual = getattr(config, "is_multilingual", hasattr(config, "lang_to_id"))
        languages = config.lang_to_id if self._is_multilingual else {"en": None}
        self._language_ids = {name.strip("<|>"): token for name, token in languages.items()}
        self._max_tokens = model.config.max_target_positions // 2
        """The prompt may take half of the decoder's positions."""
        backend = self._tokenizer.backend_tokenizer
        self._prompt_tokenizer = Tokenizer(backend.model)  # It has no control tokens.
        self._prompt_tokenizer.pre_tokenizer = backend.pre_tokenizer

    def options(self, language: str | None, prompt: str | None, temperature: float, words: bool) -> Options:
        # A model that was tuned for one language names it in its config.
        name = (language or getattr(self._config, "language", None) or "").strip("<|>").lower()
        if (code := TO_LANGUAGE_CODE.get(name, name)) and code not in self._language_ids:
            raise ValueError(f"'language' is {name[:40]!r}, and the model knows {', '.join(self._language_ids)}")
        if words and not getattr(self._config, "alignment_heads", None):
            raise ValueError("Word times need alignment_heads in the model's generation config")
        code = (code or None) if self._is_multilingual else "en"
        return Options(code, self._prompt_ids((prompt or "").strip()), temperature, words)

    def _prompt_ids(self, prompt: str) -> tuple[int, ...]:
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"'prompt' has {len(prompt):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")
        if not prompt:
            return ()
        prompt.encode()  # The tokenizer would raise TypeError for a lone surrogate.
        ids = self._prompt_tokenizer.encode(" " + prompt).ids
        return self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids[1 - self._max_tokens :]

    def read(self, window: Window, pause: Callable[[], None]) -> Reading:
        model, options, size = self._model, window.options, len(window.samples)
        if abs(window.samples).max() < _SILENCE:
            return Reading([], [], options.language, size)
        features = self._extract(
            window.samples, sampling_rate=self.rate, return_tensors="pt", return_attention_mask=True
        ).to(model.device, model.dtype)
        encoded = model.get_encoder()(features.input_features)
        pause()
        language, no_speech_prob = self._listen(encoded)
        language = options.language or language
        inputs = {"encoder_outputs": encoded, "attention_mask": features.attention_mask}
        inputs |= {"language": language, "task": "transcribe"} if self._is_multilingual else {}
        for temperature in [options.temperature] if options.temperature else _TEMPERATURES:
            attempt = self._attempt(inputs, options, temperature, pause)
            if attempt.avg_logprob < _MIN_LOGPROB and no_speech_prob > _MAX_NO_SPEECH_PROB:
                return Reading([], [], language, size)
            if attempt.avg_logprob >= _MIN_LOGPROB and attempt.compression_ratio <= _MAX_COMPRESSION_RATIO:
                break

        def clock(seconds: Any) -> float:
            return round(window.start / self.rate + min(float(seconds), size / self.rate), 3)

        segments, words = [], list[Word]()
        scores = attempt.temperature, attempt.avg_logprob, attempt.compression_ratio, no_speech_prob
        for found in attempt.segments:
            tokens, start, end = found["tokens"].tolist(), clock(found["start"]), clock(found["end"])
            if (text := self._text(tokens)).strip() and start < end:
                segments.append(Segment(start, end, text, tokens, 100 * window.start // self.rate, *scores))
                words += self._words(found, language, clock) if options.words else ()
        return Reading(segments, words, language, self._advance(attempt.segments[-1], size))

    def _listen(self, encoded: Any) -> tuple[str, float]:
        """Return the likeliest language, and the probability that nobody speaks. Whisper's first token tells both."""
        start = torch.tensor([[self._config.decoder_start_token_id]], device=self._model.device)
        logits = self._model(encoder_outputs=encoded, decoder_input_ids=start, use_cache=False).logits[0, 0].float()
        no_speech_prob = float(logits.softmax(0)[self._config.no_timestamps_token_id - 1])
        if not self._is_multilingual:
            return "en", no_speech_prob
        return list(self._language_ids)[int(logits[list(self._language_ids.values())].argmax())], no_speech_prob

    def _attempt(
        self, inputs: dict[str, Any], options: Options, temperature: float, pause: Callable[[], None]
    ) -> _Attempt:
        scorer = _Scorer(pause)
        output = self._model.generate(
            **inputs,
            prompt_ids=torch.tensor(options.prompt_ids, device=self._model.device) if options.prompt_ids else None,
            temperature=temperature,
            **({"do_sample": True, "top_k": 0} if temperature else {}),
            num_beams=1,
            logits_processor=transformers.LogitsProcessorList([scorer]),
            force_unique_generate_call=True,
            return_timestamps=True,
            return_token_timestamps=options.words,
            return_segments=True,
        )
        (segments,) = output["segments"]
        result = segments[0]["result"]
        tokens = (result["sequences"] if isinstance(result, dict) else result).tolist()
        text = self._text(tokens[segments[0]["idxs"][0] :])
        return _Attempt(segments, temperature, scorer.mean(tokens[-1]), compression_ratio(text))

    def _advance(self, last_segment: dict[str, Any], size: int) -> int:
        """Two times in a row at the end mean that another segment began, which the window cut off."""
        is_time = (last_segment["tokens"][-2:] > self._config.no_timestamps_token_id).tolist()
        end = round(float(last_segment["end"]) * self.rate)
        return end if is_time == [True, True] and 0 < end < size else size

    def _text(self, tokens: list[int]) -> str:
        text_tokens = [token for token in tokens if token < self._tokenizer.eos_token_id]
        return self._tokenizer.backend_tokenizer.decode(text_tokens)

    def _words(self, segment: dict[str, Any], language: str, clock: Callable[[Any], float]) -> Iterator[Word]:
        """A token's timestamp marks its end, and a segment begins with a token that is not text."""
        tokens, ends = segment["tokens"].tolist(), segment["token_timestamps"].tolist()
        places = [place for place, token in enumerate(tokens) if token < self._tokenizer.eos_token_id]
        text_tokens = [tokens[place] for place in places]
        words, _, groups = _combine_tokens_into_words(self._tokenizer, text_tokens, LANGUAGES.get(language))
        for word, group in zip(words, groups, strict=True):
            if word.strip():
                yield Word(word.strip(), clock(ends[places[group[0]] - 1]), clock(ends[places[group[-1]]]))


class _Scorer(transformers.LogitsProcessor):
    """Adds up the chosen tokens' logprobs, keeping only the latest step's. It also pauses between tokens."""

    def __init__(self, pause: Callable[[], None]) -> None:
        self._pause, self._sum, self._count = pause, 0.0, 0
        self._logprobs = torch.zeros(0)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        if self._count:
            self._sum += float(self._logprobs[input_ids[0, -1]])
        self._logprobs, self._count = scores[0].log_softmax(0), self._count + 1
        self._pause()
        return scores

    def mean(self, last_token: int) -> float:
        return (self._sum + float(self._logprobs[last_token])) / self._count
