"""What conversion asks of a model. A transformers model answers itself; any other `nn.Module` is a plain module."""

from collections import Counter
from typing import Any

import torch
from transformers import PreTrainedModel


def is_plain_module(model: Any) -> bool:
    return not isinstance(model, PreTrainedModel)


def device(model: Any) -> torch.device:
    return next(model.parameters()).device if is_plain_module(model) else model.device


def dtype(model: Any) -> torch.dtype:
    """Return the model's floating dtype. That of a plain module is the one that most of its weights have."""
    if not is_plain_module(model):
        return model.dtype
    counts: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.is_floating_point():
            counts[weight.dtype] += weight.numel()
    return counts.most_common(1)[0][0]


def base_model(model: Any) -> Any:
    return model if is_plain_module(model) else model.base_model


def lm_head(model: Any) -> Any:
    """Return the module that computes the logits of tokens, or None."""
    return None if is_plain_module(model) else model.get_output_embeddings()


def can_generate(model: Any) -> bool:
    return not is_plain_module(model) and model.can_generate()


def label(model: Any) -> str:
    """Name the model for a message."""
    return type(model).__name__ + ("" if is_plain_module(model) else f" {model.name_or_path!r}")
