"""Reproduces the stock attention for a query whose keys are all masked, such as a decoder's left padding.

Our kernels give such a query zeros, as SDPA does under a boolean mask. Eager attention, and any attention with a
relative bias, instead adds the dtype's minimum to each masked score. That swallows the scores, so the query averages
all the values, later ones included. A forward whose padding can be read gets a dense mask with the same effect."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...batching.packing import Batch
from ...batching.step import DenseMask
from ...families.family import Family
from ...system import budget

_MASKED = -(2.0**100)
"""A bias that swallows any score. The dtype's minimum would not do, since our softmax leaves such keys out."""


def averages_masked_rows(family: Family, config: Any) -> bool:
    """Tell whether the stock model averages the values, rather than giving zeros, where a query sees no key."""
    if any(attention.masks_padded_queries or attention.sinks for attention in family.stack.attentions[:1]):
        return False  # The kernels already average for the former, and a sink takes all the weight.
    has_bias = any(attention.relative_bias is not None for attention in family.stack.attentions[:1])
    return has_bias or config._attn_implementation in (None, "eager")


def for_self_attention(batch: Batch, mask: torch.Tensor, family: Family, device: torch.device) -> Batch:
    """Return `batch`, with a dense mask if its 2-D `mask` leaves a query no key. The batch must keep its padding."""
    keys = _key_mask(mask, batch.rows)
    window = min((attention.window for attention in family.stack.attentions if attention.window), default=0)
    if keys.all() or not _leaves_a_query_no_key(keys, *_key_ranges(batch, window)):
        return batch
    budget.require(16 * batch.length * keys.size, device, "The attention mask")

    def bias(layer_window: int) -> torch.Tensor:
        if not family.always_causal:
            return _additive(keys[:, None] & _in_range(batch, layer_window), device)
        # GPT-Neo applies its own causal mask and window first, and then adds a mask that has no window.
        builtin_mask = _in_range(batch, layer_window)[None]
        return _additive(builtin_mask, device) + _additive(keys[:, None] & _in_range(batch, 0), device)

    return _with_dense_mask(batch, keys, bias(0), bias(window) if window else None)


def for_cross_attention(visible: Batch, mask: torch.Tensor, device: torch.device) -> Batch:
    """Return the decoder's view of its encoder's keys, with a dense mask if one of the inputs is all padding."""
    keys = _key_mask(mask, visible.rows)
    return visible if keys.any(1).all() else _with_dense_mask(visible, keys, _additive(keys[:, None], device), None)


def for_4d_mask(mask: torch.Tensor, averages: bool) -> torch.Tensor:
    """Return a caller's 4-D mask in a form that has stock's effect on rows that are masked throughout.

    Every attention implementation averages under an additive mask that holds the dtype's minimum."""
    if not mask.is_floating_point():
        visible = mask != 0
        return torch.where(visible, 0.0, _MASKED).float() if averages and not visible.any(-1).all() else mask
    lowest = torch.finfo(mask.dtype).min
    if mask.numel() and (mask.amax(-1) == lowest).any():
        return mask.float().masked_fill(mask == lowest, _MASKED)
    return mask


def _key_mask(mask: torch.Tensor, rows: int) -> np.ndarray:
    return np.broadcast_to((mask != 0).numpy(force=True), (rows, mask.shape[1]))


def _key_ranges(batch: Batch, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first slot that each query may see, and the one after its last, before padding is masked."""
    total = batch.past + batch.length
    slots, reach = np.arange(batch.past, total), window or total
    if batch.causal:
        return np.maximum(slots + 1 - reach, 0), slots + 1
    return np.maximum(slots - reach, 0), np.minimum(slots + reach + 1, total)


def _leaves_a_query_no_key(keys: np.ndarray, first: np.ndarray, end: np.ndarray) -> bool:
    keys_before = np.pad(keys.cumsum(1), ((0, 0), (1, 0)))
    return bool((keys_before[:, end] == keys_before[:, first]).any())


def _in_range(batch: Batch, window: int) -> np.ndarray:
    """Return `[queries, keys]`, true where the causal mask and the window let a query see a key."""
    (first, end), slots = _key_ranges(batch, window), np.arange(batch.past + batch.length)
    return (slots >= first[:, None]) & (slots < end[:, None])


def _additive(visible: np.ndarray, device: torch.device) -> torch.Tensor:
    """Turn boolean `[rows, queries, keys]` into a bias of `[rows, 1, queries, keys]`."""
    return torch.from_numpy(np.where(visible[:, None], np.float32(0), np.float32(_MASKED))).to(device)


def _with_dense_mask(batch: Batch, keys: np.ndarray, bias: torch.Tensor, local_bias: torch.Tensor | None) -> Batch:
    key_positions = torch.from_numpy(keys.cumsum(1) - 1).to(bias.device)
    probabilities = None if batch.dense is None else batch.dense.probabilities
    return replace(batch, dense=DenseMask(bias, False, False, key_positions, probabilities, local_bias))
