"""Embedders, rerankers and classifiers. sentence-transformers tokenizes their inputs and runs their modules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from ...engine import InferenceEngine
from .. import sentence_models
from ..checkpoint import Checkpoint
from ..conversion import holders
from ..patching.padding import call_skipping_pooler
from .batches import MAX_BATCH_TOKENS, Row, collate
from .truncation import SPARE_TOKENS, Clipper, Text


class BadInput(ValueError):
    """What is wrong with one input. The message lacks its subject, since only the caller knows the input's name."""


class TooLong(BadInput):
    """An input that `truncate` would make fit."""


class ForeignTokenIds(BadInput):
    """Token ids that may be another tokenizer's."""


class Encoder:
    """Turns inputs into rows, and rows into results. Tokenize from one thread at a time."""

    library_class: ClassVar[sentence_models.ClassName]
    tasks: tuple[str, ...]
    """Those of "embed", "rerank" and "classify" that the model does."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._valid_token_ids = range(checkpoint.skeleton.get_input_embeddings().num_embeddings)
        self._model = checkpoint.sentence_model(self.library_class)
        saved_lengths = [options.get("max_length") for options in self._model[0].processing_kwargs.values()]
        self.max_tokens: int = min(filter(None, [checkpoint.positions, self._model.max_seq_length, *saved_lengths]))
        self._clipper = Clipper(self._model.tokenizer, self.max_tokens)
        self._settings = {"use_cache": False} if hasattr(checkpoint.config, "use_cache") else {}
        self._device = torch.device("cpu")

        pad_token_id, task = getattr(checkpoint.config, "pad_token_id", None), self._model[0].transformer_task
        has_pad_token = isinstance(pad_token_id, int) and pad_token_id in self._valid_token_ids
        self._pad_token_id = (pad_token_id or 0) if has_pad_token else 0
        # An embedder's attention mask hides the padding. A causal classifier finds a row's end by the config's pad
        # token. A language model reads the last position.
        can_pad = task == "feature-extraction" or (task == "sequence-classification" and has_pad_token)
        self.max_batch_tokens = MAX_BATCH_TOKENS if can_pad else 0
        """The limit of a batch of several rows, with its padding. It is 0 if padding would change the results."""

    def attach(self, engine: InferenceEngine) -> None:
        """Give the encoder its weights. Until then it can only tokenize."""
        transformer = engine.module
        sentence_models.attach(self._model, transformer)
        holders.follow(self._model, transformer.device, transformer.config.dtype)
        self._device = transformer.device
        self._poolerless = engine._runner if holders.ignores_pooler(self._model) else None

    def prompt(self, name: str | None) -> str | None:
        """Return the saved prompt of this name, or without a name the model's default prompt."""
        prompts = self._model.prompts
        if name is not None and name not in prompts:
            raise ValueError(f"The model has no such prompt. It has: {', '.join(prompts) or 'none'}")
        return prompts.get(self._model.default_prompt_name if name is None else name)

    def rows(self, texts: Sequence[Text], prompt: str | None, truncate: bool) -> list[Row | BadInput]:
        """Tokenize the texts together. For each, return its row or what is wrong with it."""
        results: dict[int, Row | BadInput] = {}
        whole: dict[int, Text] = {}
        to_truncate: dict[int, Text] = {}
        for index, text in enumerate(texts):
            parts = [text] if isinstance(text, str) else text
            if any(sentence_models.is_media_reference(self._model, part) for part in parts):
                results[index] = BadInput("names an image, a sound or a video, and this model takes only text here")
            elif (clipped := self._clipper.clip(text)) is text:
                whole[index] = text
            elif clipped is None:
                limit = self._clipper.max_characters
                results[index] = BadInput(f"has more than {limit:,} characters, most of which the tokenizer drops")
            elif truncate:
                to_truncate[index] = clipped
            else:
                results[index] = self._too_long(f"{sum(map(len, parts)):,} characters")
        results |= self._tokenize(whole, prompt, truncate=False)
        if truncate:
            to_truncate |= {index: text for index, text in whole.items() if isinstance(results[index], TooLong)}
            results |= self._tokenize(to_truncate, prompt, truncate=True)
        return [results[index] for index in range(len(texts))]

    def run(self, rows: Sequence[Row]) -> np.ndarray:
        """Return the fp32 `[rows, width]` results of one batch, whose rows have the same settings."""
        with torch.no_grad():
            return self._compute(collate(rows, self._pad_token_id, self._device)).float().cpu().numpy()

    def _compute(self, features: dict[str, Any]) -> torch.Tensor:
        raise NotImplementedError

    def _check_settings(self, sample: Text) -> None:
        """Raise now for saved settings under which no input would work."""
        if isinstance(error := self.rows([sample], self.prompt(None), truncate=False)[0], BadInput):
            raise ValueError(f"With the model's saved settings, even the shortest input {error}")

    def _tokenize(self, texts: dict[int, Text], prompt: str | None, truncate: bool) -> dict[int, Row | BadInput]:
        if not texts:
            return {}
        truncation = {"max_length": self.max_tokens} if truncate else {"truncation": False}
        options = {"common": {"return_tensors": None}, "text": {"padding": False, "verbose": False, **truncation}}
        features = self._model.preprocess(list(texts.values()), prompt=prompt, processing_kwargs=options)
        per_token = {name: value for name, value in features.items() if isinstance(value, list)}
        settings = {name: value for name, value in features.items() if name not in per_token}
        return {
            index: self._row({name: value[at] for name, value in per_token.items()}, settings, truncate)
            for at, index in enumerate(texts)
        }

    def _row(self, per_token: dict[str, list[int]], settings: dict[str, Any], truncated: bool) -> Row | BadInput:
        ids, shared = per_token["input_ids"], tuple(sorted((settings | self._settings).items()))
        if len(ids) > self.max_tokens:
            return self._too_long(f"{len(ids):,} tokens")
        return self._id_error(ids) or Row({"attention_mask": [1] * len(ids)} | per_token, shared, truncated)

    def _id_error(self, ids: list[int]) -> BadInput | None:
        if not ids:
            return BadInput("has no tokens")
        if min(ids) not in self._valid_token_ids or max(ids) not in self._valid_token_ids:
            return BadInput(f"has a token id outside 0 to {self._valid_token_ids[-1]}")
        return None

    def _too_long(self, size: str) -> TooLong:
        return TooLong(f"has {size}, and the model takes at most {self.max_tokens:,} tokens")


class Embedder(Encoder):
    library_class = "SentenceTransformer"
    tasks = ("embed",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._saved_dimensions, self._model.truncate_dim = self._model.truncate_dim, None
        self._max_dimensions: int = self._model.get_embedding_dimension()
        self._normalizes = type(self._model[-1]).__name__ == "Normalize"
        sample = self._model.tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = sample["input_ids"], [*sample["special_tokens_mask"], 0]
        start = is_special.index(0)
        self._prefix = ids[:start]
        self._suffix = [token for token, special in zip(ids[start:], is_special[start:], strict=False) if special]
        self._check_settings("a")

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 1 <= dimensions <= self._max_dimensions:
            raise ValueError(f"The model's vectors have {self._max_dimensions:,} dimensions, not {dimensions:,}")

    def shorten(self, vector: np.ndarray, dimensions: int | None) -> np.ndarray:
        """Cut a result of `run` to the model's saved size, or to `dimensions`, where a unit vector stays one."""
        if dimensions is None:
            return vector[: self._saved_dimensions]
        vector = vector[:dimensions]
        return vector / max(np.linalg.norm(vector), 1e-12) if self._normalizes else vector

    def row_of_ids(self, ids: list[int], prompt: str | None, truncate: bool, trusted: bool) -> Row | BadInput:
        """Return the row of an input that is already tokenized. It needs the special tokens, unless it is `trusted`."""
        prefix, suffix = self._prefix, self._suffix
        if not (prefix or suffix) or ids[: len(prefix)] != prefix or ids[len(ids) - len(suffix) :] != suffix:
            if not trusted:
                return ForeignTokenIds("has token ids without this model's special tokens")
            prefix, suffix = [], []
        if len(ids) > self.max_tokens and not truncate:
            return self._too_long(f"{len(ids):,} tokens")
        if error := self._id_error(ids):
            return error
        text_ids = ids[len(prefix) : len(ids) - len(suffix)]
        if prompt or "message" in self._model.modalities:  # Prompts and chat templates apply to text.
            kept = self._clipper.keep(text_ids, self.max_tokens + SPARE_TOKENS)
            (row,) = self.rows([self._model.tokenizer.decode(kept)], prompt, truncate)
        else:
            kept = self._clipper.keep(text_ids, self.max_tokens - len(prefix) - len(suffix))
            row = self._row({"input_ids": [*prefix, *kept, *suffix]}, {"modality": "text"}, truncated=False)
        return replace(row, truncated=True) if isinstance(row, Row) and len(kept) < len(text_ids) else row

    def _compute(self, features: dict[str, Any]) -> torch.Tensor:
        return call_skipping_pooler(self._poolerless, self._model, features)["sentence_embedding"]


class Scorer(Encoder):
    """A reranker or a classifier. Its results are logits."""

    library_class = "CrossEncoder"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, transformer, count = checkpoint.config, self._model[0], self._model.num_labels
        self.labels = [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(count)]
        self._problem_type = getattr(config, "problem_type", None)
        self._counted_token_id = config.eos_token_id if config.is_encoder_decoder else None
        reranks = count == 1 or (count == 2 and self.labels[1].lower() == "relevant")
        if not reranks and checkpoint.sentence_files.saved_as is None:
            transformer.modality_config.pop("message", None)  # transformers' pipeline applies no chat template.
        # A reranker that is a language model, or has a chat template, works only on a query and a document.
        is_plain = transformer.transformer_task == "sequence-classification" and "message" not in self._model.modalities
        self.tasks = ("rerank",) * reranks + ("classify",) * (is_plain or not reranks)
        self._check_settings(("a", "a"))

    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        """Return, for `[pairs, labels]` logits, the log-odds that each document answers its query."""
        return logits[:, 0] if len(self.labels) == 1 else logits[:, 1] - logits[:, 0]

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return the scores that transformers' text-classification pipeline gives for `[inputs, labels]` logits."""
        if self._problem_type == "regression":
            return logits
        are_independent = self._problem_type == "multi_label_classification" or len(self.labels) == 1
        wide = torch.from_numpy(logits).double()
        return (wide.sigmoid() if are_independent else wide.softmax(1)).numpy()

    def _row(self, per_token: dict[str, list[int]], settings: dict[str, Any], truncated: bool) -> Row | BadInput:
        """BART's and T5's classifiers refuse a batch whose rows have different numbers of end tokens."""
        end_tokens = sum(token == self._counted_token_id for token in per_token["input_ids"])
        return super()._row(per_token, settings | {"end_tokens": end_tokens}, truncated)

    def _compute(self, features: dict[str, Any]) -> torch.Tensor:
        del features["end_tokens"]
        return self._model(features)["scores"].reshape(len(features["input_ids"]), -1)


def open_encoder(checkpoint: Checkpoint) -> Encoder | None:
    """Return the checkpoint's embedder, reranker or classifier, or None for a model that only generates.
    Raise ValueError, before any weight is read, for a model that cannot be run."""
    files = checkpoint.sentence_files
    classifies = type(checkpoint.skeleton).__name__.endswith("ForSequenceClassification")
    if files.saved_as == "CrossEncoder" or (classifies and not files.pools):
        return Scorer(checkpoint)
    return Embedder(checkpoint) if files.modules or checkpoint.is_encoder else None
