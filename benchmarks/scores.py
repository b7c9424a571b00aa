"""An engine's error against a reference, from the outputs of both."""

import numpy as np


def kl_divergence(logits: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean KL divergence of the next token, from logits `[tokens, vocabulary]`."""
    actual, expected = _log_softmax(logits), _log_softmax(reference)
    return float((np.exp(expected) * (expected - actual)).sum(-1).mean())


def top1_agreement(logits: np.ndarray, reference: np.ndarray) -> float:
    return float(100 * (logits.argmax(-1) == reference.argmax(-1)).mean())


def lowest_cosine(hidden: np.ndarray, reference: np.ndarray) -> float:
    """Return the lowest cosine between mean-pooled rows, from hidden states `[rows, length, width]`."""
    actual, expected = (states.mean(1, dtype=np.float64) for states in (hidden, reference))
    norms = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    return float(((actual * expected).sum(-1) / norms).min())


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
