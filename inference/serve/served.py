"""The model behind the routes: what it can do, and how its inputs become checked tokens."""

from typing import Any

from ..config import InferenceConfig
from ..distributed.ranks import Ranks
from ..hf.chat import ChatTemplate, Message
from ..hf.checkpoint import Checkpoint, reset_generation_config
from ..hf.detokenize import Vocabulary, end_token_ids
from ..hf.generation.generate import Generate
from ..runtime.target import Target
from .decoding import Completion, EngineDecoding, StockLoopDecoding
from .encoders import open_encoder
from .errors import RequestError, too_long
from .schemas import MAX_INPUTS, Texts, as_prompt_list
from .worker import Service, Worker


class Served:
    def __init__(self, checkpoint: Checkpoint, config: InferenceConfig, name: str) -> None:
        self.name, self.tokenizer, self.positions = name, checkpoint.tokenizer, checkpoint.positions
        self.vocabulary = Vocabulary(self.tokenizer)
        self.completes, self.encoder = checkpoint.generates, open_encoder(checkpoint)
        self._template = ChatTemplate(self.tokenizer) if self.completes and self.tokenizer.chat_template else None
        checkpoint.check_request(config, 1, 1)

        skips = config.skip_padding is not False  # Nothing here reads padded positions.
        self.engine = checkpoint.engine(config.model_copy(update={"skip_padding": skips}))
        model = self.engine.module
        self.token_ids = range(model.get_input_embeddings().num_embeddings)
        self._generate = Generate.of(model)
        ranks = Ranks() if self.engine._runner is None else self.engine._runner.ranks
        services: dict[type, Service] = {}
        if self.completes:
            self.defaults, self.stop_token_ids = (
                model.generation_config,
                end_token_ids(model.generation_config, self.tokenizer),
            )
            services[Completion] = self._decoding(reset_generation_config(model), ranks)
        if self.encoder:
            services |= self.encoder.start(self.engine)
        self.worker = Worker(services, ranks)

    def _decoding(self, model: Any, ranks: Ranks) -> Service:
        if self._generate and not self._generate.fallback_reason():
            return EngineDecoding(self._generate)
        return StockLoopDecoding(model, Target.resolve(self.engine.inference_config), first_rank=not ranks.rank)

    def chat_prompt(self, messages: list[Message]) -> list[int]:
        if self._template is None:
            raise RequestError(400, f"{self.name} has no chat template: use /v1/completions", "messages")
        try:
            self._check_characters("messages", self._template.render(messages))
            return self._checked_prompt("messages", self._template.encode(messages))
        except ValueError as error:
            raise RequestError(400, str(error), "messages") from None

    def raw_prompts(self, prompts: Texts) -> list[list[int]]:
        """Return the token ids of each prompt of a completion. Here the text of a control token is that token."""
        items = as_prompt_list(prompts)
        if len(items) > MAX_INPUTS:
            raise RequestError(400, f"'prompt' has {len(items):,} items, and the limit is {MAX_INPUTS:,}", "prompt")
        return [self._checked_prompt("prompt", self._encode(item) if isinstance(item, str) else item) for item in items]

    def _encode(self, prompt: str) -> list[int]:
        self._check_characters("prompt", prompt)
        return self.tokenizer(prompt, return_attention_mask=False, verbose=False)["input_ids"]

    def _check_characters(self, field: str, text: str) -> None:
        """Refuse a text that cannot fit, without the cost of tokenizing it."""
        if len(text) > (self.positions - 1) * self.vocabulary.max_token_chars:
            raise too_long(field, f"{len(text):,} characters", self.positions - 1)

    def _checked_prompt(self, field: str, ids: list[int]) -> list[int]:
        if not ids:
            raise RequestError(400, f"'{field}' has no tokens", field)
        if len(ids) >= self.positions:
            raise too_long(field, f"{len(ids):,} tokens", self.positions - 1)
        self.check_ids(field, ids)
        if self._generate is not None:
            try:
                self._generate.check_is_text(ids, f"'{field}'")
            except ValueError as error:
                raise RequestError(400, str(error), field) from None
        return ids

    def check_ids(self, field: str, ids: list[int]) -> None:
        if ids and not (min(ids) in self.token_ids and max(ids) in self.token_ids):
            raise RequestError(400, f"'{field}' has a token id outside 0 to {self.token_ids[-1]}", field)
