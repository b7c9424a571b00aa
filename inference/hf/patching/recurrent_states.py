"""Reads and writes the recurrent states in a transformers cache, whose `LinearAttentionLayer`s stay stock."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...cache.layout import ModelStates
from ...cache.recurrent import RecurrentState
from ...system import huge_pages


class CachedRecurrentStates:
    """transformers keeps a convolution's `[rows, channels, taps]` in the model's dtype and a scan's matrices in fp32,
    for each layer. We keep one fp32 buffer for each row, with all layers."""

    def __init__(self, cache: Any, states: ModelStates, dtype: torch.dtype) -> None:
        self._layers = [(cache.layers[index], state) for index, state in states.recurrent.items()]
        self._size, self._device, self._dtype = states.recurrent_size, states.device, dtype

    @property
    def length(self) -> int:
        return int(getattr(self._layers[0][0], "cumulative_length_linear", 0))  # Older releases do not count.

    def read(self, rows: int) -> list[RecurrentState | None]:
        if not self._layers[0][0].has_previous_state[0]:
            return [None] * rows
        memory = self._new_memory(rows)
        for layer, kind, part in self._parts(memory):
            cached = getattr(layer, kind)[0]
            if (found := None if cached is None else tuple(cached.shape)) != part.shape:
                raise ValueError(f"The cache holds {kind} of the shape {found}; this call needs {tuple(part.shape)}")
            part.copy_(cached.detach())
        return [RecurrentState(row) for row in memory]

    def write(self, states: Sequence[RecurrentState | None], length: int) -> None:
        memory = self._new_memory(len(states))  # The stock forward writes in place, so it must not get our own states.
        for row, state in zip(memory, states, strict=True):
            row[:] = 0 if state is None else state.memory
        # The layer's own `lazy_initialization` would import torch's compiler, which takes seconds.
        for layer, kind, part in self._parts(memory):
            if kind == "conv_states":
                part = part.to(self._dtype, memory_format=torch.contiguous_format, copy=True)
                layer.dtype, layer.device, layer.conv_kernel_size[0] = self._dtype, self._device, part.shape[2]
                layer.cumulative_length_linear = torch.tensor(length, device=self._device)
            getattr(layer, kind)[0] = part
            getattr(layer, f"is_{kind}_initialized")[0] = layer.has_previous_state[0] = True

    def _new_memory(self, rows: int) -> torch.Tensor:
        return huge_pages.empty((rows, self._size), torch.float32, self._device)

    def _parts(self, memory: torch.Tensor) -> Iterator[tuple[Any, str, torch.Tensor]]:
        """Yield each cache layer, the name of each of its states, and a view of `memory` in that state's shape."""
        start = 0
        for layer, state in self._layers:
            for kind, shape in zip(("conv_states", "recurrent_states"), state.shapes, strict=False):
                part = memory[:, start : (start := start + math.prod(shape))].unflatten(1, shape)
                yield layer, kind, part.mT if kind == "conv_states" or state.transposed_in_cache else part
