"""LAMBADA: how often, and with what probability, a model predicts the last word of a passage."""

from typing import Any

import torch

from .. import terminal
from .agreement import right_padded

_BATCH_TOKENS = 2048


class Lambada:
    def __init__(self, tokenizer: Any, pairs: list[tuple[str, str]], positions: int) -> None:
        """`pairs` are contexts with their targets. A passage longer than the model's `positions` keeps its end."""
        # A target tokenised alone would get a start-of-text space from SentencePiece, so it is cut from the whole.
        wholes = tokenizer([context + target for context, target in pairs]).input_ids
        contexts = tokenizer([context for context, _ in pairs]).input_ids
        passages = []
        for number, (whole, context) in enumerate(zip(wholes, contexts, strict=True), 1):
            shared = next((i for i, (a, b) in enumerate(zip(whole, context, strict=False)) if a != b), len(context))
            tokens, targets = whole[-positions - 1 :], len(whole) - shared
            if not 0 < targets < len(tokens):
                raise ValueError(f"LAMBADA passage {number} does not tokenise into a context and a last word")
            passages.append((tokens, targets))
        self._count = len(passages)
        self._batches: list[list[tuple[list[int], int]]] = []
        for passage in sorted(passages, key=lambda each: -len(each[0])):  # Like lengths together waste no padding.
            if not self._batches or (len(self._batches[-1]) + 1) * len(self._batches[-1][0][0]) > _BATCH_TOKENS:
                self._batches.append([])
            self._batches[-1].append(passage)

    def score(self, model: Any, label: str) -> dict[str, float]:
        """A passage is right if every token of its target is the argmax. Perplexity is per passage, not per token."""
        right, surprise = 0, 0.0
        for batch in terminal.progress(self._batches, label):
            inputs = right_padded([tokens[:-1] for tokens, _ in batch], model.device)
            hidden = model.base_model(**inputs, use_cache=False)[0]
            ends = [row[len(tokens) - 1 - n : len(tokens) - 1] for row, (tokens, n) in zip(hidden, batch, strict=True)]
            logits = model.get_output_embeddings()(torch.cat(ends)).float().cpu()
            targets = torch.tensor([token for tokens, n in batch for token in tokens[-n:]])
            surprise += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            right += sum(bool(hits.all()) for hits in (logits.argmax(-1) == targets).split([n for _, n in batch]))
        perplexity = torch.tensor(surprise / self._count, dtype=torch.float64).exp().item()
        return {"lambada_accuracy": right / self._count, "lambada_perplexity": perplexity}
