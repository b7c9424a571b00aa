"""One loaded model: the tasks that it can do, and the services that do them."""

from collections.abc import Mapping
from typing import Literal

from ..config import InferenceConfig
from ..distributed.ranks import Ranks
from ..hf.checkpoint import SPEECH_KINDS, Checkpoint
from .encoders import open_encoder
from .generator import Generator
from .speech import Speech
from .worker import Service

Task = Literal["generate", "embed", "rerank", "classify", "transcribe", "tokenize"]


class Served:
    """The constructor refuses what it can before any weight is read. `load` reads them."""

    def __init__(self, checkpoint: Checkpoint, name: str, adapters: Mapping[str, str], truncate: bool) -> None:
        """`adapters` has the folder of each LoRA adapter by its name. `truncate` is an encoder's default."""
        self.name, self.tokenizer, self.positions = name, checkpoint.tokenizer, checkpoint.positions
        self.truncate, self.adapter_names = truncate, list(adapters)
        self._checkpoint = checkpoint
        self.generator = Generator(checkpoint, name, adapters) if checkpoint.generates else None
        self.encoder = open_encoder(checkpoint)
        self.speech = Speech(checkpoint) if checkpoint.kind in SPEECH_KINDS else None
        self._parts = [part for part in (self.generator, self.encoder, self.speech) if part is not None]
        self.tasks = {"tokenize", *(task for part in self._parts for task in part.tasks)}
        self.services: dict[type, Service] = {}
        """By the type of their jobs."""

    def load(self, config: InferenceConfig) -> None:
        self._checkpoint.check_request(config, 1, 1)
        skips = config.skip_padding is not False  # Nothing here reads padded positions.
        self.engine = self._checkpoint.engine(config.model_copy(update={"skip_padding": skips}))
        self.ranks = Ranks() if self.engine._runner is None else self.engine._runner.ranks
        for part in self._parts:
            self.services |= part.start(self.engine)
