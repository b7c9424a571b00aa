"""What all adapters share. A workload calls one of an adapter's methods, whose inputs are lists and numpy arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inference.bench import timer
from inference.cached import cached_property

from ..records import Setup

DECODE_STEPS, OUTPUT_TOKENS = 24, 48
EMBEDDING_BATCH, EMBEDDING_TOKENS = 32, 256  # As sentence-transformers has them for MiniLM.
SAMPLE_RATE = 16_000
Batch = dict[str, np.ndarray]


class Adapter:
    """One model, loaded in one engine. Token ids are int64 `[rows, length]`."""

    version = ""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @staticmethod
    def export(setup: Setup, target: Path) -> None:
        """Write the engine's own copy of the model into the folder `target`."""
        raise NotImplementedError

    def close(self) -> None:
        """End any process that the adapter has started."""

    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        """Return the last positions' logits `[rows, keep, vocabulary]` after `past` cached tokens (0 clears them)."""
        raise NotImplementedError

    def encode(self, batch: Batch) -> np.ndarray:
        """Return an encoder's first output: its last hidden states, or a CTC model's logits."""
        raise NotImplementedError

    def generate(self, ids: np.ndarray, count: int, on_step: Callable[[], None]) -> None:
        """Decode `count` greedy tokens a row from an empty cache, ignoring EOS, in the thinnest possible loop."""
        past = 0
        for _ in range(count):
            logits = self.step(ids, past, keep=1)
            past, ids = past + ids.shape[1], logits.argmax(-1)
            on_step()

    def prefill(self, ids: np.ndarray) -> None:
        self.generate(ids, 1, lambda: None)

    def decode(self, ids: np.ndarray) -> timer.Seconds:
        """Return the mean time from one token to the next."""
        stamps: list[float] = []
        self.generate(ids, 1 + DECODE_STEPS, lambda: stamps.append(timer.now()))
        check_count(len(stamps), 1 + DECODE_STEPS)
        return timer.Seconds((stamps[-1] - stamps[0]) / DECODE_STEPS)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate([self.step(row[None], past=0, keep=len(row))[0].copy() for row in ids])

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained(self.setup.checkpoint)
        tokenizer.enable_truncation(EMBEDDING_TOKENS)
        tokenizer.enable_padding()
        return tokenizer

    def tokenize(self, texts: Sequence[Any]) -> Batch:
        """Tokenize texts, or pairs of texts, with the `tokenizers` library alone."""
        rows = self._tokenizer.encode_batch(texts) if len(texts) > 1 else [self._tokenizer.encode(*_parts(texts[0]))]
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}

    def embed(self, texts: list[str]) -> np.ndarray:
        """Return mean-pooled unit vectors, computed in batches of similar lengths."""
        order, parts = sorted(range(len(texts)), key=lambda index: len(texts[index])), []
        for start in range(0, len(texts), EMBEDDING_BATCH):
            batch = self.tokenize([texts[index] for index in order[start : start + EMBEDDING_BATCH]])
            parts.append((batch["attention_mask"][:, None].astype(np.float32) @ self.encode(batch))[:, 0])
        sums = np.concatenate(parts)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=-1, keepdims=True)

    def embed_each(self, texts: list[str]) -> None:
        for text in texts:
            self.embed([text])


def _parts(text: str | tuple[str, str]) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def check_count(count: int, expected: int) -> None:
    if count != expected:
        raise RuntimeError(f"The engine gave {count} tokens, not {expected}")


def decoder_inputs(ids: np.ndarray, past: int, keep: int) -> Batch:
    """Return the inputs of a decoder that optimum exported, and the one that we add to slice before its LM head."""
    rows, length = ids.shape
    return {
        "input_ids": ids,
        "attention_mask": np.ones((rows, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (rows, 1)),
        "logits_from": np.array([length - keep]),
    }


def graph_inputs(batch: Batch, names: Sequence[str]) -> Batch:
    """Return the inputs that an exported encoder has. Token types are required there, and optional in a batch."""
    return {name: batch[name] if name in batch else np.zeros_like(batch["input_ids"]) for name in names}


def export_task(setup: Setup) -> str:
    tasks = {"decoder": "text-generation-with-past", "ctc": "automatic-speech-recognition"}
    return tasks.get(setup.model.kind, "feature-extraction")
