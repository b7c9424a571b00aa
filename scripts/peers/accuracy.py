"""An engine's error against fp32 transformers."""

import numpy as np

from .catalog import Model
from .engines.base import Runner


def outputs(runner: Runner, model: Model, ids: np.ndarray) -> np.ndarray:
    """A decoder's log-probabilities `[tokens, vocabulary]`, or an encoder's unit mean-pooled `[batch, hidden]`."""
    if model.is_decoder:
        logits = np.concatenate([runner.logits(row[None])[0].copy() for row in ids])
        shifted = logits - logits.max(-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
        return shifted
    pooled = runner.encode(ids).mean(1, dtype=np.float64)
    return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)


def errors(model: Model, actual: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    if not model.is_decoder:
        return {"cosine": float((actual * reference).sum(-1).min())}
    divergence = (np.exp(reference) * (reference - actual)).sum(-1).mean()
    agreement = (actual.argmax(-1) == reference.argmax(-1)).mean()
    return {"kl": max(float(divergence), 0.0), "top1": float(agreement)}
