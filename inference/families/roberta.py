"""RoBERTa and XLM-RoBERTa: BERT, with positions that count the ids other than padding."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from . import bert
from .family import ModelMap, Tokens, UnsupportedModel


def describe(model: Any) -> ModelMap:
    padding = model.embeddings.padding_idx
    if padding is None:
        raise UnsupportedModel(f"pad_token_id=None is not supported for {model.config.model_type}: positions need it")
    return replace(bert.describe(model), place=partial(_place, padding))


def _place(padding: int, tokens: Tokens) -> torch.Tensor:
    if tokens.positions is not None:
        return tokens.positions
    if tokens.ids is None:  # With embeddings, the stock model counts from the start whatever the cache holds.
        return torch.arange(tokens.length, device="cpu") + padding + 1
    real = tokens.ids != padding
    return (real.cumsum(1) + tokens.past) * real + padding
