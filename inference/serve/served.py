"""The model behind the routes: what it can do, and how its inputs become checked tokens."""

from typing import Any

import jinja2

from ..config import InferenceConfig
from ..distributed.ranks import Ranks
from ..hf.checkpoint import Checkpoint, decode_plainly
from ..hf.generation.generate import Generate
from ..runtime.target import Target
from .decoding import Completion, OneByOne, Scheduled
from .encoders import open_encoder
from .errors import Refused, too_long
from .schemas import MOST_INPUTS, Texts, listed
from .text import Vocabulary
from .worker import Service, Worker

Row = dict[str, list[int]]


class Served:
    def __init__(self, checkpoint: Checkpoint, config: InferenceConfig, name: str) -> None:
        self.name, self.tokenizer, self.positions = name, checkpoint.tokenizer, checkpoint.positions
        self.vocabulary = Vocabulary(self.tokenizer)
        self.completes, self.encoder = checkpoint.generates, open_encoder(checkpoint)
        checkpoint.check_request(config, 1, 1)

        skips = config.skip_padding is not False  # Nothing here reads padded positions.
        self.engine = checkpoint.engine(config.model_copy(update={"skip_padding": skips}))
        model = self.engine.module
        self.token_ids = range(model.get_input_embeddings().num_embeddings)
        ranks = Ranks() if self.engine._runner is None else self.engine._runner.ranks
        services: dict[type, Service] = {}
        if self.completes:
            self.defaults, self.ends = model.generation_config, self._ends(model.generation_config)
            services[Completion] = self._decoding(decode_plainly(model), ranks)
        if self.encoder:
            services |= self.encoder.start(self.engine)
        self.worker = Worker(services, ranks)

    def _ends(self, defaults: Any) -> frozenset[int]:
        own = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
        return frozenset({*own, self.tokenizer.eos_token_id} - {None})

    def _decoding(self, model: Any, ranks: Ranks) -> Service:
        if (ours := Generate.of(model)) and not ours.obstacle():
            return Scheduled(ours)
        return OneByOne(model, Target.resolve(self.engine.inference_config), first_rank=not ranks.rank)

    def chat_prompt(self, turns: list[dict[str, str]]) -> list[int]:
        if not self.tokenizer.chat_template:
            raise Refused(400, f"{self.name} has no chat template: use /v1/completions", "messages")
        try:
            text = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise Refused(400, f"The model's chat template refuses these messages: {error}", "messages") from None
        return self._encode("messages", self.positions - 1, text, add_special_tokens=False)["input_ids"]

    def rows(self, field: str, given: Texts, most: int) -> list[Row]:
        """Each has 1 to `most` tokens."""
        items = listed(given)
        if len(items) > MOST_INPUTS:
            raise Refused(400, f"'{field}' has {len(items):,} items, and the limit is {MOST_INPUTS:,}", field)
        return [
            self._encode(field, most, each)
            if isinstance(each, str)
            else self._checked(field, most, {"input_ids": each, "attention_mask": [1] * len(each)})
            for each in items
        ]

    def _encode(self, field: str, most: int, *texts: str, **options: Any) -> Row:
        if (size := sum(map(len, texts))) > most * self.vocabulary.longest:
            raise too_long(field, f"{size:,} characters", most)
        # In lists, since a tokenizer takes a lone second text that is empty for none.
        batch = self.tokenizer(*([text] for text in texts), return_attention_mask=True, verbose=False, **options)
        return self._checked(field, most, {name: rows[0] for name, rows in batch.items()})

    def _checked(self, field: str, most: int, row: Row) -> Row:
        ids = row["input_ids"]
        if not ids:
            raise Refused(400, f"'{field}' has no tokens", field)
        if len(ids) > most:
            raise too_long(field, f"{len(ids):,} tokens", most)
        self.check_ids(field, ids)
        return row

    def check_ids(self, field: str, ids: list[int]) -> None:
        if ids and not (min(ids) in self.token_ids and max(ids) in self.token_ids):
            raise Refused(400, f"'{field}' has a token id outside 0 to {self.token_ids[-1]}", field)
