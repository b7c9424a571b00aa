"""LAMBADA: how often, and with what probability, a model predicts the last word of a passage."""

from typing import Any

import torch

from .. import terminal
from .agreement import right_padded

_BATCH_TOKENS = 2048


class Lambada:
    def __init__(
        self, tokenizer: Any, pairs: list[tuple[str, str]], positions: int, vocab_size: int | None = None
    ) -> None:
        """`pairs` are contexts with their targets. A passage longer than the model's `positions` keeps its end.
        Only the first `vocab_size` logits count."""
        self._vocab_size = vocab_size
        # A target tokenised alone would get a start-of-text space from SentencePiece, so it is cut from the passage.
        full_passages = tokenizer([context + target for context, target in pairs]).input_ids
        contexts = tokenizer([context for context, _ in pairs]).input_ids
        passages = []
        for number, (full_passage, context) in enumerate(zip(full_passages, contexts, strict=True), 1):
            prefix_len = next(
                (i for i, (a, b) in enumerate(zip(full_passage, context, strict=False)) if a != b), len(context)
            )
            tokens, targets = full_passage[-positions - 1 :], len(full_passage) - prefix_len
            if not 0 < targets < len(tokens):
                raise ValueError(f"LAMBADA passage {number} does not tokenise into a context and a last word")
            passages.append((tokens, targets))
        self._count = len(passages)
        self._batches: list[list[tuple[list[int], int]]] = []
        for passage in sorted(passages, key=lambda item: -len(item[0])):  # Sorting by length minimizes padding.
            if not self._batches or (len(self._batches[-1]) + 1) * len(self._batches[-1][0][0]) > _BATCH_TOKENS:
                self._batches.append([])
            self._batches[-1].append(passage)

    def score(self, model: Any, label: str) -> dict[str, float]:
        """Return accuracy and perplexity, both per passage.
        A passage is correct if every target token is the argmax."""
        correct, nll = 0, 0.0
        for batch in terminal.progress(self._batches, label):
            inputs = right_padded([tokens[:-1] for tokens, _ in batch], model.device)
            # The whole model is called, since some scale or cap what their LM head gives.
            spans = [slice(len(tokens) - 1 - n, len(tokens) - 1) for tokens, n in batch]
            length = inputs["input_ids"].shape[1]
            kept = model(**inputs, use_cache=False, logits_to_keep=length - min(span.start for span in spans)).logits
            skipped = length - kept.shape[1]
            rows = [row[span.start - skipped : span.stop - skipped] for row, span in zip(kept, spans, strict=True)]
            logits = torch.cat(rows)[:, : self._vocab_size].float().cpu()
            targets = torch.tensor([token for tokens, n in batch for token in tokens[-n:]])
            nll += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            correct += sum(bool(hits.all()) for hits in (logits.argmax(-1) == targets).split([n for _, n in batch]))
        perplexity = torch.tensor(nll / self._count, dtype=torch.float64).exp().item()
        return {"lambada_accuracy": correct / self._count, "lambada_perplexity": perplexity}
