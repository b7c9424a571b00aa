"""Our growing buffers inside transformers' `DynamicCache`, which keeps its own crop, reorder and copy."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from ...cache.dense import CacheBuffer, KVCache
from ...cache.kv_format import decode


class BufferedLayer(DynamicLayer):
    """Keeps every slot even under a sliding window, which the attention applies itself."""

    def __init__(self) -> None:
        self.parts = CacheBuffer(), CacheBuffer()
        super().__init__()

    keys = property(lambda self: self.parts[0].get(), lambda self, value: self.parts[0].set(value))
    values = property(lambda self: self.parts[1].get(), lambda self, value: self.parts[1].set(value))
    is_initialized = property(lambda self: self.parts[0].buffer is not None, lambda self, value: None)
    dtype = property(lambda self: decode(self.parts[0].buffer[:0]).dtype)
    device = property(lambda self: self.parts[0].buffer.device)

    def __copy__(self) -> "BufferedLayer":
        return _holding(self)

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
        """transformers' own rule finds the length, on tensors with no memory. The spare room is kept."""
        if self.is_initialized:
            ruler = DynamicLayer()
            ruler.update(*[torch.empty(1, 1, self.get_seq_length(), 1, device="meta")] * 2)
            ruler.crop(*args, **kwargs)
            for part in self.parts:
                part.length = ruler.get_seq_length()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for part in self.parts:
            part.select_rows(beam_idx)


def _holding(layer: Any) -> BufferedLayer:
    new = BufferedLayer()
    new.keys, new.values = layer.keys, layer.values
    return new


def own_part(cache: Any) -> Any:
    """That for self-attention, if it has another for an encoder's keys and values."""
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def needs_gradient(cache: Any) -> bool:
    """Of a cache that has no `fallback_reason`. Prefix tuning learns the keys and values that a cache starts with."""
    parts = (cache.self_attention_cache, cache.cross_attention_cache) if type(cache) is EncoderDecoderCache else [cache]
    for layer in (layer for part in parts for layer in part.layers):
        own = type(layer) is BufferedLayer
        held = (layer.parts[0].buffer, layer.parts[1].buffer) if own else (layer.keys, layer.values)
        if any(each is not None and each.requires_grad for each in held):
            return True
    return False


def fallback_reason(cache: Any) -> str | None:
    """Why our kernels cannot use this cache, if they cannot."""
    if not isinstance(cache, Cache):
        raise TypeError(f"The cache must be a transformers Cache, not {type(cache).__name__}")
    if type(cache).update is not Cache.update or not hasattr(cache, "layers") or cache.offloading:
        return f"an offloaded or custom {type(cache).__name__}"
    for layer in cache.layers:
        if type(layer) is BufferedLayer:
            continue
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"a cache of {type(layer).__name__}"
        if layer.get_seq_length() and layer.get_seq_length() != layer.keys.shape[2]:
            return "a cache that has dropped keys outside its window"
    return None


def adopt(cache: Any, layers: int) -> KVCache:
    """Swaps the layers of a cache that has no `fallback_reason` for ours, keeping what they hold."""
    for index, old in enumerate(cache.layers):
        if type(old) is not BufferedLayer:
            cache.layers[index] = _holding(old)
    cache.layers += [BufferedLayer() for _ in range(layers - len(cache.layers))]
    return KVCache([layer.parts for layer in cache.layers[:layers]])
