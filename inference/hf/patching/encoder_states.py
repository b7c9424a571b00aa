"""The arguments of a decoder's forward that come from its encoder."""

from typing import Any

import numpy as np
import torch
from transformers import EncoderDecoderCache

from ...batching.encoder_keys import EncoderKeys
from ...batching.packing import Batch, Inputs, pack_batch
from ...cache.dense import KVCache
from ...cache.view import CacheView, DenseView
from ...engine import encoder_keys
from ...engine.runner import Runner
from . import cache, masked_rows


def cache_fallback_reason(kv_cache: Any) -> str | None:
    if type(kv_cache) is not EncoderDecoderCache:
        return cache.fallback_reason(kv_cache) or f"a {type(kv_cache).__name__} in place of an EncoderDecoderCache"
    cross = kv_cache.cross_attention_cache
    if cross.get_seq_length() and not kv_cache.is_updated.get(0):
        return "encoder keys in the cache that are not marked as updated"
    return cache.fallback_reason(kv_cache.self_attention_cache) or cache.fallback_reason(cross)


def fallback_reason(given: dict[str, Any]) -> str | None:
    if given.get("encoder_hidden_states") is None:
        return "a decoder without encoder_hidden_states"
    return "a 4-D encoder_attention_mask" if getattr(given.get("encoder_attention_mask"), "ndim", 0) == 4 else None


def checked(runner: Runner, states: Any, rows: int) -> torch.Tensor:
    width = runner.model.stack.hidden_size
    if not isinstance(states, torch.Tensor) or not states.is_floating_point():
        raise TypeError(f"The encoder's output must be a floating tensor, not {getattr(states, 'dtype', type(states))}")
    if states.dim() != 3 or len(states) not in (1, rows) or not states.shape[1] or states.shape[2] != width:
        raise ValueError(f"The encoder's output has shape {list(states.shape)}, not [{rows}, length, {width}]")
    return states.expand(rows, -1, -1)


def visible(runner: Runner, mask: Any, states: torch.Tensor, probabilities: list[torch.Tensor] | None = None) -> Batch:
    """A token for each row, with its range of keys: the encoder's last one, which sees what all of the decoder's do."""
    rows, length = states.shape[:2]
    if mask is not None and getattr(mask, "shape", None) not in ((rows, length), (1, length)):
        found = list(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise ValueError(f"The encoder's attention_mask is {found}, but its output has {[rows, length]} tokens")
    last = Inputs(rows, 1, mask=mask, past=length - 1, causal=False, keep_padding=True, probabilities=probabilities)
    return pack_batch(last, runner.device)


def keys_for(
    runner: Runner,
    given: dict[str, Any],
    rows: int,
    kv_cache: Any,
    probabilities: list[torch.Tensor] | None,
    averages_masked_rows: bool,
) -> EncoderKeys:
    """Return the encoder's keys and values for a forward. They are computed now, unless `kv_cache` has them."""
    states = checked(runner, given["encoder_hidden_states"], rows)
    mask = given.get("encoder_attention_mask")
    seen = visible(runner, mask, states, probabilities)
    if averages_masked_rows and mask is not None:
        seen = masked_rows.for_cross_attention(seen, mask, runner.device)
    layers, length = len(runner.model.blocks), states.shape[1]
    held = KVCache.empty(layers) if kv_cache is None else cache.adopt(kv_cache.cross_attention_cache, layers)
    if held.length not in (0, length):
        raise ValueError(f"The cache has the keys of {held.length} encoder tokens, but its output has {length}")
    view = encoder_keys.in_cache(runner, states, held)
    return EncoderKeys(view, np.arange(rows), seen.table["first"], seen.table["last"], seen.dense)


def commit(kv_cache: Any, view: CacheView, length: int) -> None:
    """Once the call has succeeded. `view` is of the buffers that were reserved in this cache."""
    assert isinstance(view, DenseView)
    layers = len(view.layers)
    cache.adopt(kv_cache.cross_attention_cache, layers).commit(view, length)
    kv_cache.is_updated.update(dict.fromkeys(range(layers), True))
