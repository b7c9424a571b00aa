"""Prints an answer as it is generated, with the same text and the same stopping point as the server's."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import terminal
from ..hf.detokenize import TextStream, Vocabulary, end_token_ids, stop_strings


class Printer:
    """The streamer and the stopping criterion of one call of `generate`."""

    def __init__(self, model: Any, tokenizer: Any, vocabulary: Vocabulary, prompt: Sequence[int] = ()) -> None:
        """If `prompt` is given, the answer is detokenized as a continuation of its text."""
        self._stop_token_ids = end_token_ids(model.generation_config, tokenizer)
        self._stream = TextStream(vocabulary, stop_strings(model.generation_config.stop_strings), prompt)
        self._has_seen_prompt = self._interrupted = False
        self.text = ""

    def options(self) -> dict[str, Any]:
        """Return the arguments of `generate` that end the answer. The streamer is passed apart from these."""
        return {
            "eos_token_id": sorted(self._stop_token_ids) or None,
            "stop_strings": None,
            "stopping_criteria": [self._should_stop],
        }

    def interrupt(self) -> None:
        self._interrupted = True

    def put(self, tokens: torch.Tensor) -> None:
        if self._has_seen_prompt:
            for token in tokens.flatten().tolist():
                self._add(None if token in self._stop_token_ids else token, last=False)
        self._has_seen_prompt = True

    def end(self) -> None:
        self._add(None, last=True)
        terminal.say()

    def _add(self, token: int | None, last: bool) -> None:
        if not self._stream.stopped:
            piece = self._stream.add(token, last)
            self.text += piece
            if terminal.is_first_rank():
                print(piece, end="", flush=True)

    def _should_stop(self, ids: torch.Tensor, scores: Any) -> torch.Tensor:
        return torch.tensor([self._stream.stopped or self._interrupted], device=ids.device)
