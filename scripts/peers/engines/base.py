"""The interface that each engine implements for the comparison."""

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
        """The model id or folder that transformers loads."""
        return str(self.workspace.checkpoint(self.model)) if self.model.is_random else self.model.hub_id


class Runner(ABC):
    """One model, loaded in one engine in one weight format. Token ids are int64 `[batch, length]`, unpadded."""

    description: str  # the version and the options, recorded beside the figures
    megabytes: float | None = None  # the size of the weights, if the engine reports it

    @abstractmethod
    def __init__(self, setting: Setting) -> None: ...

    @staticmethod
    def export(model: Model, workspace: Workspace, target: Path) -> None:
        """Write the model into `target` in each of the engine's formats."""
        raise NotImplementedError("this engine reads Hugging Face checkpoints as they are")

    @abstractmethod
    def generate(self, ids: np.ndarray, count: int, on_step: Callable[[], None]) -> np.ndarray:
        """Return greedy tokens `[batch, count]`, from an empty cache and ignoring EOS. `on_step` follows each step."""

    @abstractmethod
    def logits(self, ids: np.ndarray) -> np.ndarray:
        """Return a decoder's logits, `[1, length, vocabulary]`."""

    @abstractmethod
    def encode(self, ids: np.ndarray) -> np.ndarray:
        """Return an encoder's last hidden state, `[batch, length, hidden]`. A vision model's `ids` are pixels."""

    def generate_seq2seq(self, source: np.ndarray, beams: int, fixed_length: bool) -> list[int]:
        """Return an encoder-decoder's new tokens for one source, which is token ids or a spectrogram. There are
        OUTPUT_TOKENS if `fixed_length`, or else as many as come before the end token, up to MAX_OUTPUT_TOKENS."""
        raise NotImplementedError

    def min_seconds(self, workload: Workload) -> float | None:
        """Return the roofline time of one forward pass, or None if this engine cannot measure it."""
        return None


class SteppedRunner(Runner):
    """A runtime that offers only a forward pass, under the thinnest possible greedy loop."""

    @abstractmethod
    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        """Return the last positions' logits `[batch, keep, vocabulary]` after `past` cached tokens (0 clears them)."""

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
    """Return the inputs of a decoder that optimum exported, and the one that we add to slice before its LM head."""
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
