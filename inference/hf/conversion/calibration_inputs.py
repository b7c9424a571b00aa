"""The inputs that calibration uses when the user gives none. They are seeded, and need no tokenizer or processor."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import clone_model

_ROWS, _LENGTH = 8, 64
_TEXT_ARGUMENTS = {"input_ids", "attention_mask", "token_type_ids", "use_cache"}
_SILENCE = -0.7  # Whisper's features lie within 2 of their peak, which for speech is about 1.3.
_SOUNDS, _SOUND_SAMPLES = 75, 1280
_SCREENED_IDS = 4096  # Reserved tokens matter only among this many first ids, since later ones are seldom drawn.
_COMMON_IDS = 100  # This many first ids are about equally likely.


def candidates(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield keyword arguments that the model may accept, the best for calibration first."""
    ids = tokens(model)
    yield from _audio(model)
    for probe in clone_model.probes(model):
        realistic = {}
        if "input_ids" in probe:
            realistic["input_ids"] = ids
        if "input_features" in probe:
            realistic["input_features"] = _spectrogram(probe["input_features"])
        if "decoder_input_ids" in probe:
            rows = ids if "input_ids" in probe else ids[:1]
            prompt = ids.new_tensor(_decoder_prompt(model)).expand(len(rows), -1)
            realistic["decoder_input_ids"] = torch.cat([prompt, rows.flip(0)[:, 1:]], 1)[:, : ids.shape[1]]
        if realistic:
            yield probe | realistic
        yield probe


def shortened(inputs: dict[str, Any]) -> dict[str, Any] | None:
    """Cut an encoder's tokens into rows of three, each between the first and the last token of the first row, which
    are usually special ones. Return None for any other inputs."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.dim() != 2 or inputs.keys() - _TEXT_ARGUMENTS:
        return None
    rows = list(ids) if mask is None else [row[real.bool()] for row, real in zip(ids, mask, strict=True)]
    words = torch.cat([row[1:-1] for row in rows])[: _ROWS * _LENGTH]
    words = words[: len(words) // 3 * 3].view(-1, 3)
    first, last = (token.expand(len(words), 1) for token in (rows[0][:1], rows[0][-1:]))
    return {"input_ids": torch.cat([first, words, last], 1)} if len(words) else None


def _spectrogram(noise: Tensor) -> Tensor:
    """Shape white noise like Whisper's log-mel features: smooth, and padded with silence after the first half."""
    smooth = F.avg_pool2d(noise, 7, stride=1, padding=3)
    features = (smooth * 3.5).clamp(min=_SILENCE)
    features[..., features.shape[-1] // 2 :] = _SILENCE
    return features


def _audio(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield a few seconds of input for a model that reads a waveform, or a spectrogram with the time axis first."""
    parameters, generator = inspect.signature(type(model).forward).parameters, torch.Generator().manual_seed(0)
    config = getattr(model.config, "encoder_config", model.config)
    if "input_values" in parameters and hasattr(config, "conv_stride"):
        audio = {"input_values": _babble(generator)}
    elif "input_features" in parameters and hasattr(config, "subsampling_factor") and hasattr(config, "num_mel_bins"):
        noise = torch.randn(1, 2400, config.num_mel_bins, generator=generator, device="cpu")
        smooth = F.avg_pool2d(noise, 7, stride=1, padding=3)
        audio = {"input_features": smooth / smooth.std()}  # Each of Parakeet's bins has a variance of 1.
    else:
        return
    yield audio | ({"decoder_input_ids": tokens(model, 1)[:, :2]} if "decoder_input_ids" in parameters else {})


def _babble(generator: torch.Generator) -> Tensor:
    """Make six seconds of a waveform like speech at 16 kHz: a buzz or a hiss through three resonances, which change
    twelve times a second, with pauses. White noise would calibrate worse than nothing."""

    def uniform(low: Any, high: Any, count: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(_SOUNDS, count, generator=generator, device="cpu")

    hertz = torch.fft.rfftfreq(_SOUND_SAMPLES, 1 / 16000, device="cpu")
    pulses = (torch.arange(_SOUND_SAMPLES, device="cpu") % uniform(70, 170).round() == 0).float()
    noise, is_voiced = torch.randn(pulses.shape, generator=generator, device="cpu"), uniform(0, 1) < 0.7
    lowest = torch.tensor([250.0, 900, 2200], device="cpu")
    formants = uniform(lowest, lowest * torch.tensor([3.2, 2.5, 1.5], device="cpu"), 3) * (2 - is_voiced.float())
    response = (
        1 / (1 + 1j * (hertz - formants[..., None]) / (80 * (5 - 4 * is_voiced[..., None]))) / formants[..., None]
    ).sum(1)
    sounds = torch.fft.irfft(torch.fft.rfft(torch.where(is_voiced, pulses, noise)) * response)
    loudness = uniform(-2, 0).exp() * torch.where(is_voiced, 1, 0.3) * (uniform(0, 1) < 0.75)
    fade = torch.hann_window(_SOUND_SAMPLES, device="cpu").sqrt()
    speech = (sounds / sounds.std(1, keepdim=True) * loudness * fade + 0.003 * noise).view(1, -1)
    return (speech - speech.mean()) / speech.std()


def _decoder_prompt(model: Any) -> list[int]:
    """Return the tokens with which `generate` begins: a start token, and Whisper's language, task and format."""
    config = getattr(model, "generation_config", None) or model.config
    choices = (getattr(config, name, None) or {} for name in ("lang_to_id", "task_to_id"))
    tokens = [getattr(config, "decoder_start_token_id", None), *(min(ids.values(), default=None) for ids in choices)]
    return [token for token in (*tokens, getattr(config, "no_timestamps_token_id", None)) if isinstance(token, int)]


def tokens(model: Any, rows: int = _ROWS) -> Tensor:
    """Draw token ids with a Zipf distribution, like that of words. Real text calibrates little better.

    The special tokens matter: their activations are the largest. Half of the rows lack them, as some callers' do."""
    config = model.config.get_text_config()
    vocab_size = getattr(config, "vocab_size", None) or 4
    trained = _trained_ids(model, vocab_size)
    length = max(min(_LENGTH, (getattr(config, "max_position_embeddings", None) or _LENGTH + 2) - 2), 2)
    uniform = torch.rand(rows, length, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float64)
    ranks = (_COMMON_IDS * (len(trained) / _COMMON_IDS + 1) ** uniform - _COMMON_IDS).long()
    ids = trained[ranks.clamp(max=len(trained) - 1)]
    for column, names, bert_id in (0, ("cls", "bos"), 101), (-1, ("sep", "eos"), 102):
        known = [getattr(config, f"{name}_token_id", None) for name in names]
        token = next((token for token in known if isinstance(token, int)), bert_id)  # BERT's configs name neither.
        if 0 <= token < vocab_size:
            ids[::2, column] = token
    return ids


def _trained_ids(model: Any, vocab_size: int) -> Tensor:
    """Return the token ids without the reserved ones, of which BERT's vocabulary begins with a thousand.

    Tokens that never occurred in training have nearly the same embedding as their neighbours.
    """
    ids = torch.arange(vocab_size, device="cpu")
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return ids
    if not isinstance(table, torch.nn.Embedding) or min(vocab_size, table.num_embeddings) < _SCREENED_IDS:
        return ids
    rows = F.embedding(ids[:_SCREENED_IDS].to(table.weight.device), table.weight)
    distances = rows.diff(dim=0).norm(dim=1).cpu()
    untrained = distances < 0.6 * distances.quantile(0.75)
    return torch.cat([ids[: _SCREENED_IDS - 1][~untrained], ids[_SCREENED_IDS - 1 :]])
