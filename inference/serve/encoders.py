"""The model behind the embedding and reranking routes. The rest of the server uses `open_encoder` and `start` only."""

from typing import Any

from ..engine import InferenceEngine
from ..hf import pooling
from ..hf.checkpoint import Checkpoint
from ..hf.loading.location import Location
from .encoding import Compute, Encoding, Inputs, Row, relevance
from .errors import Refused, too_long
from .schemas import MOST_INPUTS, Texts, listed
from .worker import Service


class Encoder:
    """An embedder if it has a pooling, and otherwise a reranker."""

    def __init__(self, checkpoint: Checkpoint, pool: pooling.Pooling | None) -> None:
        self._checkpoint, self._tokenizer, self.pooling = checkpoint, checkpoint.tokenizer, pool
        self._limit = min(checkpoint.positions, (pool and pool.length) or self._tokenizer.model_max_length)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._vocabulary = checkpoint.skeleton.get_input_embeddings().num_embeddings
        self.width = checkpoint.config.hidden_size

    def start(self, engine: InferenceEngine) -> dict[type, Service]:
        """Returns the worker's services, by the type of their jobs."""
        model = engine.module
        compute = self._embedding(model) if self.pooling else relevance(model)
        return {Inputs: Encoding(compute, getattr(self._checkpoint.config, "pad_token_id", 0) or 0, model.device)}

    def _embedding(self, model: Any) -> Compute:
        pool, options = self.pooling, {"use_cache": False} if self._checkpoint.generates else {}
        assert pool is not None
        return lambda batch: pool(model.base_model(**batch, **options)[0], batch["attention_mask"])

    def rows(self, given: Texts) -> list[Row]:
        assert self.pooling is not None
        items = listed(given)
        if len(items) > MOST_INPUTS:
            raise Refused(400, f"'input' has {len(items):,} items, and the limit is {MOST_INPUTS:,}", "input")
        return [
            self._tokenize("input", item.lower() if self.pooling.lower_case else item)
            if isinstance(item, str)
            else self._checked("input", {"input_ids": item, "attention_mask": [1] * len(item)})
            for item in items
        ]

    def pairs(self, query: str, documents: list[str]) -> list[Row]:
        return [self._tokenize("documents", query, document) for document in documents]

    def _tokenize(self, field: str, *texts: str) -> Row:
        if (size := sum(map(len, texts))) > self._limit * self._longest_token:
            raise too_long(field, f"{size:,} characters", self._limit)
        batch = self._tokenizer(*([text] for text in texts), return_attention_mask=True, verbose=False)
        return self._checked(field, {name: rows[0] for name, rows in batch.items()})

    def _checked(self, field: str, row: Row) -> Row:
        if not (ids := row["input_ids"]):
            raise Refused(400, f"'{field}' has no tokens", field)
        if len(ids) > self._limit:
            raise too_long(field, f"{len(ids):,} tokens", self._limit)
        if min(ids) < 0 or max(ids) >= self._vocabulary:
            raise Refused(400, f"'{field}' has a token id outside 0 to {self._vocabulary - 1}", field)
        return row


def open_encoder(checkpoint: Checkpoint) -> Encoder | None:
    """Returns None for a model that only generates. Raises ValueError, before any weight is read, for a model that
    cannot be served."""
    if type(checkpoint.skeleton).__name__.endswith("ForSequenceClassification"):
        if (labels := checkpoint.config.num_labels) > 2:
            raise ValueError(f"{checkpoint.name} is a classifier with {labels} labels, not a reranker")
        return Encoder(checkpoint, None)
    pool = pooling.read(Location(checkpoint.name))
    return Encoder(checkpoint, pool or pooling.Pooling()) if pool or checkpoint.is_encoder else None
