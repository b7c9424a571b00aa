"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT, with positions that count only the tokens that are not padding."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..batching.packing import Inputs
from . import bert
from .family import Family, UnsupportedModel

MODEL_TYPES = ("roberta", "xlm-roberta", "camembert")


def describe(model: Any) -> Family:
    padding = model.embeddings.padding_idx
    if padding is None:
        raise UnsupportedModel(f"pad_token_id=None is not supported for {model.config.model_type}: positions need it")
    return replace(bert.describe(model), positions=partial(positions, padding))


def positions(padding: int, inputs: Inputs) -> torch.Tensor:
    if inputs.positions is not None:
        return inputs.positions
    if inputs.ids is None:  # With embeddings, the stock model counts from the start whatever the cache holds.
        return torch.arange(inputs.length, device="cpu") + padding + 1
    is_token = inputs.ids != padding
    return (is_token.cumsum(1) + inputs.past) * is_token + padding
