"""What the comparison asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..catalog import Model, Workload
from ..workspace import Workspace


@dataclass(frozen=True)
class Setting:
    workspace: Workspace
    model: Model
    format: str
    threads: int

    @property
    def source(self) -> str:
        """What transformers loads."""
        return str(self.workspace.checkpoint(self.model)) if self.model.is_random else self.model.hub_id


class Runner(ABC):
    """One model, loaded in one engine in one weight format. Token ids are int64 `[batch, length]`, unpadded."""

    description: str  # the version and the options, recorded beside the figures
    megabytes: float | None = None  # of the weights, if the engine can tell

    @abstractmethod
    def __init__(self, setting: Setting) -> None: ...

    @staticmethod
    def export(model: Model, workspace: Workspace, target: Path) -> None:
        """Write the model into `target` in each of the engine's formats."""
        raise NotImplementedError("this engine reads Hugging Face checkpoints as they are")

    @abstractmethod
    def generate(self, ids: np.ndarray, count: int, on_step: Callable[[], None]) -> np.ndarray:
        """Greedy tokens `[batch, count]` from an empty cache, past any end of text; `on_step` follows each column."""

    @abstractmethod
    def logits(self, ids: np.ndarray) -> np.ndarray:
        """A decoder's `[1, length, vocabulary]`."""

    @abstractmethod
    def encode(self, ids: np.ndarray) -> np.ndarray:
        """An encoder's last hidden state, `[batch, length, hidden]`. A vision model's `ids` are pixels."""

    def transduce(self, source: np.ndarray, beams: int, exactly: bool) -> list[int]:
        """An encoder-decoder's new tokens for one source, of ids or a spectrogram: `exactly` OUTPUT_TOKENS, or else as
        many as come before the end token, up to MOST_TOKENS."""
        raise NotImplementedError

    def least_seconds(self, workload: Workload) -> float | None:
        """The hardware's limit for one pass through the weights, from an engine that can measure it."""
        return None


class SteppedRunner(Runner):
    """A runtime that offers only a forward pass, under the thinnest possible greedy loop."""

    @abstractmethod
    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        """Logits `[batch, keep, vocabulary]` of the last positions, after `past` cached tokens (0 clears the cache)."""

    def generate(self, ids: np.ndarray, count: int, on_step: Callable[[], None]) -> np.ndarray:
        columns = []
        past = 0
        for _ in range(count):
            logits = self.step(ids, past, keep=1)
            past += ids.shape[1]
            ids = logits.argmax(-1)
            columns.append(ids)
            on_step()
        return np.concatenate(columns, axis=1)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self.step(ids, past=0, keep=ids.shape[1])


def decoder_inputs(ids: np.ndarray, past: int, keep: int) -> dict[str, np.ndarray]:
    """The inputs of a decoder that optimum exported, and the one that we add to slice before its LM head."""
    batch, length = ids.shape
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        "logits_from": np.array([length - keep]),
    }


def encoder_inputs(ids: np.ndarray) -> dict[str, np.ndarray]:
    if ids.ndim == 4:
        return {"pixel_values": ids}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
