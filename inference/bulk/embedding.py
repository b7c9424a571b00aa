"""Embeds the rows of a file, in batches of similar lengths."""

import numpy as np

from ..config import InferenceConfig
from ..engine.sampler import NOT_FINITE
from ..hf.checkpoint import Checkpoint
from ..hf.encoders.batches import Row, by_length
from ..hf.encoders.models import BadInput, Embedder, TooLong, open_encoder
from .job import DONE, Finish, Result, ShowProgress, Texts, windows

TRUNCATED = "truncated"
WINDOW_ROWS, WINDOW_CHARACTERS = 2048, 1 << 20
"""This much of the file is tokenized and sorted by length at a time."""


class Embedding:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: InferenceConfig,
        prompt_name: str | None,
        dimensions: int | None,
        truncate: bool,
    ) -> None:
        embedder = open_encoder(checkpoint)
        if not isinstance(embedder, Embedder):
            kind = "a language model" if embedder is None else "a reranker or a classifier"
            raise ValueError(f"{checkpoint.name} is {kind}, not an embedder")
        embedder.check_dimensions(dimensions)
        checkpoint.check_request(config, 1, 1)
        self._checkpoint, self._config, self._embedder = checkpoint, config, embedder
        self._prompt, self._dimensions, self._truncate = embedder.prompt(prompt_name), dimensions, truncate
        self.columns = ["embedding", *[TRUNCATED] * truncate]

    def run(self, texts: Texts, finish: Finish, show_progress: ShowProgress) -> None:
        embedder, skips = self._embedder, self._config.skip_padding is not False  # Nothing reads padded positions.
        embedder.attach(self._checkpoint.engine(self._config.model_copy(update={"skip_padding": skips})))
        for window in windows(texts, WINDOW_ROWS, WINDOW_CHARACTERS):
            tokenized = embedder.rows([text for _, text in window], self._prompt, self._truncate)
            numbers, rows = [], []
            for (number, _), row in zip(window, tokenized, strict=True):
                if isinstance(row, BadInput):
                    finish(number, ValueError(f"its text {row}" + ": see --truncate" * isinstance(row, TooLong)))
                else:
                    numbers.append(number)
                    rows.append(row)
            for batch in by_length(rows, embedder.max_batch_tokens):
                for at, vector in zip(batch, embedder.run([rows[at] for at in batch]), strict=True):
                    finish(numbers[at], self._result(rows[at], vector))

    def _result(self, row: Row, vector: np.ndarray) -> Result | Exception:
        if not np.isfinite(vector).all():
            return FloatingPointError(NOT_FINITE)
        fields = {"embedding": self._embedder.shorten(vector, self._dimensions).tolist(), TRUNCATED: row.truncated}
        return Result({column: fields[column] for column in self.columns}, TRUNCATED if row.truncated else DONE)
