"""The arguments of a decoder's forward that come from its encoder."""

from typing import Any

import numpy as np
import torch
from transformers import EncoderDecoderCache

from ...batching.adapters import RowAdapters
from ...batching.encoder_keys import EncoderKeys
from ...batching.packing import Batch, Inputs, pack_batch
from ...cache.dense import KVCache
from ...cache.view import CacheView, DenseView
from ...engine import cross_attention
from ...engine.runner import Runner
from . import cache, masked_rows


def cache_fallback_reason(kv_cache: Any) -> str | None:
    if type(kv_cache) is not EncoderDecoderCache:
        return cache.fallback_reason(kv_cache) or f"a {type(kv_cache).__name__} in place of an EncoderDecoderCache"
    cross = kv_cache.cross_attention_cache
    if cross.get_seq_length() and not kv_cache.is_updated.get(0):
        return "encoder keys in the cache that are not marked as updated"
    return cache.fallback_reason(kv_cache.self_attention_cache) or cache.fallback_reason(cross)


def fallback_reason(arguments: dict[str, Any]) -> str | None:
    if arguments.get("encoder_hidden_states") is None:
        return "a decoder without encoder_hidden_states"
    return "a 4-D encoder_attention_mask" if getattr(arguments.get("encoder_attention_mask"), "ndim", 0) == 4 else None


def checked(runner: Runner, states: Any, rows: int) -> torch.Tensor:
    width = runner.model.stack.hidden_size
    if not isinstance(states, torch.Tensor) or not states.is_floating_point():
        raise TypeError(f"The encoder's output must be a floating tensor, not {getattr(states, 'dtype', type(states))}")
    if states.dim() != 3 or len(states) not in (1, rows) or not states.shape[1] or states.shape[2] != width:
        raise ValueError(f"The encoder's output has shape {list(states.shape)}, not [{rows}, length, {width}]")
    return states.expand(rows, -1, -1)


def visible(runner: Runner, mask: Any, states: torch.Tensor, probabilities: list[torch.Tensor] | None = None) -> Batch:
    """Return each row's range of encoder keys, as that of the encoder's last token, which sees them all."""
    rows, length = states.shape[:2]
    if mask is not None and getattr(mask, "shape", None) not in ((rows, length), (1, length)):
        found = list(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise ValueError(f"The encoder's attention_mask is {found}, but its output has {[rows, length]} tokens")
    last = Inputs(rows, 1, mask=mask, past=length - 1, causal=False, keep_padding=True, probabilities=probabilities)
    return pack_batch(last, runner.device)


def keys_for(
    runner: Runner,
    arguments: dict[str, Any],
    rows: int,
    kv_cache: Any,
    probabilities: list[torch.Tensor] | None,
    averages_masked_rows: bool,
    adapters: RowAdapters,
) -> EncoderKeys:
    """Return the encoder's keys and values for a forward. They are computed now, unless `kv_cache` has them."""
    states = checked(runner, arguments["encoder_hidden_states"], rows)
    mask = arguments.get("encoder_attention_mask")
    keys = visible(runner, mask, states, probabilities)
    if averages_masked_rows and mask is not None:
        keys = masked_rows.for_cross_attention(keys, mask, runner.device)
    layers, length = len(runner.model.states.encoder_kv), states.shape[1]
    dense = KVCache.empty(layers) if kv_cache is None else cache.adopt_cross(kv_cache, layers)
    if dense.length not in (0, length):
        raise ValueError(f"The cache has the keys of {dense.length} encoder tokens, but its output has {length}")
    view = cross_attention.write_dense(runner, states, dense, adapters)
    return EncoderKeys(view, np.arange(rows), keys.table["first"], keys.table["last"], keys.dense)


def commit(kv_cache: Any, view: CacheView, length: int) -> None:
    """Mark the encoder's keys as cached, once the call has succeeded. `view` has the buffers of this cache."""
    assert isinstance(view, DenseView)
    layers = len(view.layers)
    cache.adopt_cross(kv_cache, layers).commit(view, length)
    kv_cache.is_updated.update(dict.fromkeys(range(layers), True))
