"""The model behind the routes: what it can do, and how its inputs become checked tokens."""

from typing import Any

import jinja2

from ..config import InferenceConfig
from ..distributed.ranks import Ranks
from ..hf import pooling
from ..hf.checkpoint import Checkpoint, decode_plainly
from ..hf.generation.generate import Generate
from ..hf.loading.location import Location
from ..runtime.target import Target
from .decoding import Completion, OneByOne, Scheduled
from .encoding import Compute, Encoding, Inputs, Row, relevance
from .errors import Refused
from .schemas import MOST_INPUTS, Texts
from .text import Vocabulary
from .worker import Service, Worker


class Served:
    def __init__(self, checkpoint: Checkpoint, config: InferenceConfig, name: str) -> None:
        self.name, self.tokenizer, self.positions = name, checkpoint.tokenizer, checkpoint.positions
        self.vocabulary = Vocabulary(self.tokenizer)
        self.completes = not checkpoint.is_encoder
        self.reranks = type(checkpoint.skeleton).__name__.endswith("ForSequenceClassification")
        if self.reranks and checkpoint.config.num_labels > 2:
            raise ValueError(
                f"{checkpoint.name} is a classifier with {checkpoint.config.num_labels} labels, not a reranker"
            )
        self.pooling = None if self.reranks else pooling.read(Location(checkpoint.name))
        if checkpoint.is_encoder and not self.reranks:
            self.pooling = self.pooling or pooling.Pooling()
        self.input_length = min(
            self.positions, (self.pooling and self.pooling.length) or self.tokenizer.model_max_length
        )
        checkpoint.check_request(config, 1, 1)

        skips = config.skip_padding is not False  # Nothing here reads padded positions.
        self.engine = checkpoint.engine(config.model_copy(update={"skip_padding": skips}))
        model = self.engine.module
        self.width = checkpoint.config.hidden_size
        self.token_ids = range(model.get_input_embeddings().num_embeddings)
        ranks = Ranks() if self.engine._runner is None else self.engine._runner.ranks
        services: dict[type, Service] = {}
        if self.completes:
            self.defaults, self.ends = model.generation_config, self._ends(model.generation_config)
            services[Completion] = self._decoding(decode_plainly(model), ranks)
        if self.reranks or self.pooling:
            compute = relevance(model) if self.reranks else self._embedding(model)
            services[Inputs] = Encoding(compute, getattr(checkpoint.config, "pad_token_id", 0) or 0, model.device)
        self.worker = Worker(services, ranks)

    def _ends(self, defaults: Any) -> frozenset[int]:
        own = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
        return frozenset({*own, self.tokenizer.eos_token_id} - {None})

    def _decoding(self, model: Any, ranks: Ranks) -> Service:
        if (ours := Generate.of(model)) and not ours.obstacle():
            return Scheduled(ours)
        return OneByOne(model, Target.resolve(self.engine.inference_config), first_rank=not ranks.rank)

    def _embedding(self, model: Any) -> Compute:
        pool, options = self.pooling, {"use_cache": False} if self.completes else {}
        assert pool is not None
        return lambda batch: pool(model.base_model(**batch, **options)[0], batch["attention_mask"])

    def chat_prompt(self, turns: list[dict[str, str]]) -> list[int]:
        if not self.tokenizer.chat_template:
            raise Refused(400, f"{self.name} has no chat template: use /v1/completions", "messages")
        try:
            text = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise Refused(400, f"The model's chat template refuses these messages: {error}", "messages") from None
        return self._encode("messages", self.positions - 1, text, add_special_tokens=False)["input_ids"]

    def rows(self, field: str, given: Texts, most: int, lower_case: bool = False) -> list[Row]:
        """Each has 1 to `most` tokens."""
        items = listed(given)
        if len(items) > MOST_INPUTS:
            raise Refused(400, f"'{field}' has {len(items):,} items, and the limit is {MOST_INPUTS:,}", field)
        return [
            self._encode(field, most, each.lower() if lower_case else each)
            if isinstance(each, str)
            else self._checked(field, most, {"input_ids": each, "attention_mask": [1] * len(each)})
            for each in items
        ]

    def pairs(self, query: str, documents: list[str]) -> list[Row]:
        return [self._encode("documents", self.input_length, query, each) for each in documents]

    def _encode(self, field: str, most: int, *texts: str, **options: Any) -> Row:
        if (size := sum(map(len, texts))) > most * self.vocabulary.longest:
            raise _too_long(field, f"{size:,} characters", most)
        # In lists, since a tokenizer takes a lone second text that is empty for none.
        batch = self.tokenizer(*([text] for text in texts), return_attention_mask=True, verbose=False, **options)
        return self._checked(field, most, {name: rows[0] for name, rows in batch.items()})

    def _checked(self, field: str, most: int, row: Row) -> Row:
        ids = row["input_ids"]
        if not ids:
            raise Refused(400, f"'{field}' has no tokens", field)
        if len(ids) > most:
            raise _too_long(field, f"{len(ids):,} tokens", most)
        self.check_ids(field, ids)
        return row

    def check_ids(self, field: str, ids: list[int]) -> None:
        if ids and not (min(ids) in self.token_ids and max(ids) in self.token_ids):
            raise Refused(400, f"'{field}' has a token id outside 0 to {self.token_ids[-1]}", field)


def listed(given: Texts) -> list[Any]:
    """Texts, or lists of token ids."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def _too_long(field: str, size: str, most: int) -> Refused:
    message = f"'{field}' has {size}, and the model takes at most {most:,} tokens"
    return Refused(400, message, field, "context_length_exceeded")
