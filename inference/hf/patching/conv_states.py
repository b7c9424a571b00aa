"""Reads and writes the convolution states in a transformers cache, whose `LinearAttentionLayer`s stay stock."""

from collections.abc import Sequence
from typing import Any

import torch

from ...cache.layout import ModelStates
from ...cache.recurrent import RecurrentState


class ConvStates:
    """transformers keeps a `[rows, channels, taps]` tensor for each layer, in the model's dtype. We keep one fp32
    buffer for each row, with every layer's `[taps, channels]`."""

    def __init__(self, cache: Any, states: ModelStates, dtype: torch.dtype) -> None:
        self._layers = [cache.layers[index] for index in states.recurrent]
        self._shapes = [state.shapes[0] for state in states.recurrent.values()]
        self._size, self._device, self._dtype = states.recurrent_size, states.device, dtype

    @property
    def length(self) -> int:
        return int(getattr(self._layers[0], "cumulative_length_linear", 0))  # Older releases do not count.

    def read(self, rows: int) -> list[RecurrentState | None]:
        if not self._layers[0].has_previous_state[0]:
            return [None] * rows
        parts = []
        for layer, (taps, channels) in zip(self._layers, self._shapes, strict=True):
            if (found := tuple(layer.conv_states[0].shape)) != (wanted := (rows, channels, taps)):
                raise ValueError(f"The cache holds (batch, channels, taps) = {found}; this call needs {wanted}")
            parts.append(layer.conv_states[0].detach().mT.flatten(1))
        return [RecurrentState(row) for row in torch.cat(parts, 1).to(self._device, torch.float32)]

    def write(self, states: Sequence[RecurrentState | None], length: int) -> None:
        zeros = torch.zeros(self._size, dtype=torch.float32, device=self._device)
        joined = torch.stack([zeros if state is None else state.memory for state in states]).to(self._dtype)
        parts = joined.split([taps * channels for taps, channels in self._shapes], 1)
        for layer, part, shape in zip(self._layers, parts, self._shapes, strict=True):
            # The layer's own `lazy_initialization` would import torch's compiler, which takes seconds.
            layer.dtype, layer.device, layer.conv_kernel_size[0] = self._dtype, self._device, shape[0]
            layer.conv_states[0] = part.unflatten(1, shape).mT.contiguous()
            layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
            layer.cumulative_length_linear = torch.tensor(length, device=self._device)
