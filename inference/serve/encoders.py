"""The models behind the embedding and reranking routes. sentence-transformers tokenizes their inputs and runs their
modules. The rest of the server uses only `open_encoder` and `Encoder.start`."""

from typing import Any, ClassVar

import torch

from ..engine import InferenceEngine
from ..hf import sentence_models
from ..hf.checkpoint import Checkpoint
from ..hf.conversion import holders
from .encoding import Encoding, Inputs, Row
from .errors import RequestError, too_long
from .worker import Service

# Rows are padded when they are batched, and an input that is too long is refused.
_NO_PADDING_OR_TRUNCATION = {"text": {"padding": False, "truncation": False, "verbose": False}}


class Encoder:
    """Turns inputs into rows, and gives the worker a service that runs them. Tokenize from one thread at a time."""

    library_class: ClassVar[sentence_models.ClassName]
    tasks: tuple[str, ...]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._max_token_characters = max(map(len, checkpoint.tokenizer.get_vocab()))
        self._valid_token_ids = range(checkpoint.skeleton.get_input_embeddings().num_embeddings)
        self._model = checkpoint.sentence_model(self.library_class)
        saved_lengths = [options.get("max_length") for options in self._model[0].processing_kwargs.values()]
        self._max_tokens = min(filter(None, [checkpoint.positions, self._model.max_seq_length, *saved_lengths]))
        config = checkpoint.config
        self._pad_token_id = (
            config.pad_token_id if getattr(config, "pad_token_id", None) in self._valid_token_ids else None
        )
        self._settings = {"use_cache": False} if hasattr(config, "use_cache") else {}

    def start(self, engine: InferenceEngine) -> dict[type, Service]:
        """Return the worker's services, by the type of their jobs."""
        transformer = engine.module
        sentence_models.attach(self._model, transformer)
        holders.follow(self._model, transformer.device, transformer.config.dtype)
        return {Inputs: Encoding(self._compute, self._padding(), transformer.device)}

    def prompt(self, name: str | None) -> str | None:
        """Return the saved prompt of this name, or without a name the model's default prompt."""
        prompts = self._model.prompts
        if name is not None and name not in prompts:
            raise RequestError(
                400, f"The model has no such prompt. It has: {', '.join(prompts) or 'none'}", "prompt_name"
            )
        return prompts.get(self._model.default_prompt_name if name is None else name)

    def _compute(self, features: dict[str, Any]) -> torch.Tensor:
        raise NotImplementedError

    def _padding(self) -> int | None:
        """Return the id to pad rows with, or None if padding would change their results."""
        task = self._model[0].transformer_task
        if task == "feature-extraction":  # The attention mask hides the padding.
            return self._pad_token_id or 0
        # A causal classifier finds a row's end by the config's pad token. A language model reads the last position.
        return self._pad_token_id if task == "sequence-classification" else None

    def _tokenize(self, field: str, text: str | tuple[str, str], prompt: str | None) -> Row:
        parts = [text] if isinstance(text, str) else text
        if (size := sum(map(len, parts))) > self._max_tokens * self._max_token_characters:
            raise too_long(field, f"{size:,} characters", self._max_tokens)
        if any(sentence_models.is_media_reference(self._model, part) for part in parts):
            raise RequestError(
                400, f"'{field}' names an image, a sound or a video, and this server takes only text", field
            )
        features = self._model.preprocess([text], prompt=prompt, processing_kwargs=_NO_PADDING_OR_TRUNCATION)
        per_token = {name: value[0].tolist() for name, value in features.items() if isinstance(value, torch.Tensor)}
        return self._row(field, per_token, {name: features[name] for name in features if name not in per_token})

    def _row(self, field: str, per_token: dict[str, list[int]], settings: dict[str, Any]) -> Row:
        ids = per_token["input_ids"]
        self._check_ids(field, ids)
        return Row({"attention_mask": [1] * len(ids)} | per_token, tuple(sorted((settings | self._settings).items())))

    def _check_ids(self, field: str, ids: list[int]) -> None:
        if not ids:
            raise RequestError(400, f"'{field}' has no tokens", field)
        if len(ids) > self._max_tokens:
            raise too_long(field, f"{len(ids):,} tokens", self._max_tokens)
        if min(ids) not in self._valid_token_ids or max(ids) not in self._valid_token_ids:
            raise RequestError(400, f"'{field}' has a token id outside 0 to {self._valid_token_ids[-1]}", field)


class Embedder(Encoder):
    library_class = "SentenceTransformer"
    tasks = ("embed",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.dimensions: int = self._model.get_embedding_dimension()
        sample = self._model.tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = sample["input_ids"], [*sample["special_tokens_mask"], 0]
        start = is_special.index(0)
        self._prefix = ids[:start]
        self._suffix = [token for token, special in zip(ids[start:], is_special[start:], strict=False) if special]
        self._tokenize("input", "a", self.prompt(None))  # Bad settings should fail before serving starts.

    def row(self, item: str | list[int], prompt: str | None, trust_token_ids: bool) -> Row:
        if isinstance(item, str):
            return self._tokenize("input", item, prompt)
        text_ids = self._strip_special_tokens(item)
        if text_ids is None and not trust_token_ids:
            raise RequestError(
                400,
                "'input' has token ids without this model's special tokens, so they may be another tokenizer's. Send "
                "text: LangChain's OpenAIEmbeddings sends tiktoken's ids unless check_embedding_ctx_length=False. If "
                "the ids are this model's own, set 'trust_token_ids' to true.",
                "input",
                "foreign_token_ids",
            )
        if not prompt and "message" not in self._model.modalities:
            return self._row("input", {"input_ids": item}, {"modality": "text"})
        self._check_ids("input", item)  # Prompts and chat templates apply to text, so the ids are decoded first.
        return self._tokenize("input", self._model.tokenizer.decode(item if text_ids is None else text_ids), prompt)

    def _strip_special_tokens(self, ids: list[int]) -> list[int] | None:
        """Strip the tokens that the tokenizer puts around every text. Return None if the ids do not have them."""
        start, end = len(self._prefix), len(ids) - len(self._suffix)
        has_special_tokens = (self._prefix or self._suffix) and (ids[:start], ids[end:]) == (self._prefix, self._suffix)
        return ids[start:end] if has_special_tokens else None

    def _compute(self, features: dict[str, Any]) -> torch.Tensor:
        return self._model(features)["sentence_embedding"][:, : self._model.truncate_dim]


class Reranker(Encoder):
    library_class = "CrossEncoder"
    tasks = ("rerank",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        labels = self._model.num_labels
        if labels != 1 and not (labels == 2 and str(checkpoint.config.id2label.get(1)).lower() == "relevant"):
            raise ValueError(
                f"{checkpoint.name} is a classifier with {labels} labels, not a reranker. A reranker has one label, or "
                'two of which id2label in config.json calls the second "relevant". For a classifier, use '
                "inference.from_pretrained."
            )
        self.row("a", "a", self.prompt(None))  # Bad settings should fail before serving starts.

    def row(self, query: str, document: str, prompt: str | None) -> Row:
        return self._tokenize("documents", (query, document), prompt)

    def _compute(self, features: dict[str, Any]) -> torch.Tensor:
        """Return the log-odds that each document answers its query."""
        logits = self._model(features)["scores"].float().reshape(len(features["input_ids"]), -1)
        return logits if logits.shape[1] == 1 else logits.diff()


def open_encoder(checkpoint: Checkpoint) -> Encoder | None:
    """Return the checkpoint's embedder or reranker, or None for a model that only generates.
    Raise ValueError, before any weight is read, for a model that cannot be served."""
    files = checkpoint.sentence_files
    classifies = type(checkpoint.skeleton).__name__.endswith("ForSequenceClassification")
    if files.saved_as == "CrossEncoder" or (classifies and not files.pools):
        return Reranker(checkpoint)
    return Embedder(checkpoint) if files.modules or checkpoint.is_encoder else None
