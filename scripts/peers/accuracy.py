"""An engine's error against fp32 transformers."""

import numpy as np
from rapidfuzz.distance import Levenshtein

from .catalog import MAX_OUTPUT_TOKENS, Model
from .engines.base import Runner


def outputs(runner: Runner, model: Model, ids: np.ndarray) -> np.ndarray:
    """Return the outputs that are compared with the reference.

    A decoder gives log-probabilities, `[tokens, vocabulary]`. An encoder-decoder gives greedy tokens, padded with -1.
    An encoder gives normalized embeddings, `[batch, hidden]`: mean-pooled for text, and the class token's for an image.
    """
    if model.kind in ("text-to-text", "speech"):
        generated = (runner.generate_seq2seq(source[None], 1, fixed_length=False) for source in ids)
        return np.array([tokens + [-1] * (MAX_OUTPUT_TOKENS - len(tokens)) for tokens in generated])
    if model.is_decoder:
        logits = np.concatenate([runner.logits(row[None])[0].copy() for row in ids])
        shifted = logits - logits.max(-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
        return shifted
    if model.kind == "vision":
        pooled = np.stack([runner.encode(image[None])[0, 0].astype(np.float64) for image in ids])
    else:
        pooled = runner.encode(ids).mean(1, dtype=np.float64)
    return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)


def errors(model: Model, actual: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    if model.kind in ("text-to-text", "speech"):
        ours, theirs = ([row[row >= 0].tolist() for row in tokens] for tokens in (actual, reference))
        return {"token_errors": sum(map(Levenshtein.distance, ours, theirs)) / sum(map(len, theirs))}
    if not model.is_decoder:
        return {"cosine": float((actual * reference).sum(-1).min())}
    divergence = (np.exp(reference) * (reference - actual)).sum(-1).mean()
    agreement = (actual.argmax(-1) == reference.argmax(-1)).mean()
    return {"kl": max(float(divergence), 0.0), "top1": float(agreement)}
