"""Collects the states that a model's ops declare, and says where each one lies."""

import math

import torch

from ..cached import cached_property
from ..spec import EncoderKV, PagedKV, Recurrent, SharedKV, State
from .dense import CacheShape
from .paged import PagedLayout


class ModelStates:
    """The states of one stack on one rank. Each dict is keyed by the layer's index in a transformers cache."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kv: dict[int, PagedKV] = {}
        self.encoder_kv: dict[int, EncoderKV] = {}
        self.recurrent: dict[int, Recurrent] = {}
        self.recurrent_size = 0
        """The number of floats in a `RecurrentState`."""
        self.shared_kv: set[int] = set()
        """The KV caches that a later layer reads too, by their index in a step."""
        self._kv_of_layer: dict[int, int] = {}

    def add(self, layer: int, state: State) -> int:
        """Register an op's state. Return its index among a step's KV caches, or its offset in a `RecurrentState`."""
        if isinstance(state, SharedKV):
            self.shared_kv.add(index := self._kv_of_layer[state.source_layer])
            return index
        if isinstance(state, EncoderKV):
            self.encoder_kv[max(layer, max(self.encoder_kv, default=-1) + 1)] = state
            return len(self.encoder_kv) - 1
        # A layer with several states takes several layers of a transformers cache.
        cache_layer = max(layer, max([*self.kv, *self.recurrent], default=-1) + 1)
        if isinstance(state, PagedKV):
            self._kv_of_layer[layer], self.kv[cache_layer] = len(self.kv), state
            return self._kv_of_layer[layer]
        offset, self.recurrent[cache_layer] = self.recurrent_size, state
        self.recurrent_size += sum(map(math.prod, state.shapes))
        return offset


class CacheLayout:
    """The shapes and sizes of everything that a sequence caches, with keys and values in one dtype."""

    def __init__(self, states: ModelStates, dtype: torch.dtype) -> None:
        self.states, self.dtype, self.device = states, dtype, states.device
        self.kv_shapes = [CacheShape.of(kv, dtype, self.device) for kv in states.kv.values()]
        self.encoder_shapes = [
            CacheShape(kv.kv_heads, kv.head_size, dtype, self.device) for kv in states.encoder_kv.values()
        ]
        self.recurrent_bytes = states.recurrent_size * torch.float32.itemsize

    @cached_property
    def paged(self) -> PagedLayout:
        return PagedLayout(self.kv_shapes, [kv.window for kv in self.states.kv.values()], self.dtype)

    @cached_property
    def paged_encoder(self) -> PagedLayout:
        return PagedLayout(self.encoder_shapes, [0] * len(self.encoder_shapes), self.dtype)
