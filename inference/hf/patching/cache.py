"""Our growing buffers inside transformers' `DynamicCache`, which keeps its own crop, reorder and copy."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
)

from ...cache.dense import KVCache, LayerBuffers
from ...cache.kv_format import decode
from ...layers.transformer import Transformer
from ..compat import DUMMY_LAYER
from .recurrent_states import CachedRecurrentStates


def _part_property(index: int) -> Any:
    return property(
        lambda self: self.keys_and_values()[index].get(), lambda self, value: self.keys_and_values()[index].set(value)
    )


class BufferedLayer(DynamicLayer, LayerBuffers):
    """A cache layer on our buffers. It keeps every slot even under a sliding window, which attention applies."""

    def __init__(self) -> None:
        LayerBuffers.__init__(self)
        DynamicLayer.__init__(self)

    keys = _part_property(0)
    values = _part_property(1)
    is_initialized = property(lambda self: self.parts[0].buffer is not None, lambda self, value: None)
    dtype = property(lambda self: decode(self.parts[0].buffer[:0]).dtype)
    device = property(lambda self: self.parts[0].buffer.device)

    def __copy__(self) -> "BufferedLayer":
        return _buffered(self)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.keys, self.values = key_states[:, :, :0], value_states[:, :, :0]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The stock forward needs its own dtype, whatever `kv_dtype` is."""
        if self.is_initialized:
            self.keys, self.values = self.keys.to(key_states.dtype), self.values.to(value_states.dtype)
        return super().update(key_states, value_states, *args, **kwargs)

    def get_seq_length(self) -> int:
        return self.parts[0].length

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Let transformers' own rule find the new length, on tensors with no memory. The spare room is kept."""
        if self.is_initialized:
            probe = DynamicLayer()
            probe.update(*[torch.empty(1, 1, self.get_seq_length(), 1, device="meta")] * 2)
            probe.crop(*args, **kwargs)
            for part in self.parts:
                part.length = probe.get_seq_length()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for part in self.parts:
            part.select_rows(beam_idx)


def _buffered(layer: Any) -> BufferedLayer:
    new = BufferedLayer()
    new.keys, new.values = layer.keys, layer.values
    return new


def own_part(cache: Any) -> Any:
    """Return the cache for self-attention, without any part for an encoder's keys and values."""
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def needs_gradient(cache: Any) -> bool:
    """Tell whether a cache with no `fallback_reason` needs a gradient, as one that prefix tuning has learned does."""
    parts = (cache.self_attention_cache, cache.cross_attention_cache) if type(cache) is EncoderDecoderCache else [cache]
    for layer in (layer for part in parts for layer in part.layers):
        if type(layer) is LinearAttentionLayer:
            tensors = (*layer.conv_states.values(), *layer.recurrent_states.values())
        elif type(layer) is BufferedLayer:
            tensors = tuple(part.buffer for part in layer.parts)
        else:
            tensors = layer.keys, layer.values
        if any(tensor is not None and tensor.requires_grad for tensor in tensors):
            return True
    return False


def fallback_reason(cache: Any) -> str | None:
    """Return why our kernels cannot use this cache, if they cannot."""
    if not isinstance(cache, Cache):
        raise TypeError(f"The cache must be a transformers Cache, not {type(cache).__name__}")
    if type(cache).update is not Cache.update or not hasattr(cache, "layers") or cache.offloading:
        return f"an offloaded or custom {type(cache).__name__}"
    for layer in cache.layers:
        if getattr(layer, "record_past", False) and type(layer) is LinearAttentionLayer:
            return "a cache that records its past states"
        if type(layer) in (BufferedLayer, LinearAttentionLayer, DUMMY_LAYER):
            continue
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"a cache of {type(layer).__name__}"
        if layer.get_seq_length() and layer.get_seq_length() != layer.keys.shape[2]:
            return "a cache that has dropped keys outside its window"
    return None


def adopt(cache: Any, model: Transformer) -> KVCache:
    """Return our view of a cache that has no `fallback_reason`. Its attention layers are swapped for ours."""
    states = model.states
    for index in range(len(cache.layers), max([*states.kv, *states.recurrent], default=-1) + 1):
        cache.layers.append(LinearAttentionLayer() if index in states.recurrent else BufferedLayer())
    for index in (*states.kv, *states.recurrent):
        layer = cache.layers[index]
        if type(layer) is DUMMY_LAYER or isinstance(layer, LinearAttentionLayer) != (index in states.recurrent):
            found = type(layer).__name__
            raise ValueError(
                f"Layer {index} of the cache is a {found}, unlike the model's: use DynamicCache(config=model.config)"
            )
    recurrent = CachedRecurrentStates(cache, states, model.store.precision.module_dtype) if states.recurrent else None
    return KVCache(_adopt_layers(cache, states.kv), recurrent)


def adopt_cross(cache: EncoderDecoderCache, num_layers: int) -> KVCache:
    """Return our view of the part of a cache that holds an encoder's keys and values."""
    cross = cache.cross_attention_cache
    cross.layers += [BufferedLayer() for _ in range(num_layers - len(cross.layers))]
    return KVCache(_adopt_layers(cross, range(num_layers)))


def _adopt_layers(cache: Any, indices: Iterable[int]) -> list[LayerBuffers]:
    for index, layer in enumerate(cache.layers):
        if type(layer) not in (BufferedLayer, LinearAttentionLayer, DUMMY_LAYER):
            cache.layers[index] = _buffered(layer)
    return [cache.layers[index] for index in indices]
