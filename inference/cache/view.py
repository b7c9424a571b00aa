"""How one step addresses a KV cache, whatever its memory layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..runtime.abi import CACHE_LAYER, Table
from .kv_format import decode, encode

Index = slice | torch.Tensor


class CacheView(ABC):
    """The cache as one step sees it. The kernels use `addresses`, and the torch path uses the methods."""

    dtype: torch.dtype

    @property
    @abstractmethod
    def addresses(self) -> NDArray[np.void]:
        """A `CACHE_LAYER` for each layer."""

    @abstractmethod
    def read(self, layer: int, rows: Index, slots: Index, heads: Index = slice(None)) -> list[torch.Tensor]:
        """Return the keys and the values, indexed as if each were `[rows, kv_heads, slots, head size]`."""

    @abstractmethod
    def locate(self, table: Table) -> Any:
        """Work out where these tokens go. `write` takes the result, for any layer."""

    @abstractmethod
    def write(self, layer: int, places: Any, new: torch.Tensor) -> None:
        """Store the tokens' keys and values, given as `[tokens, 2, kv_heads, head size]`. A layer whose keys are
        also its values stores only the keys."""


class DenseView(CacheView):
    """The key and value buffers of every layer, each `[rows, kv_heads, capacity, slot size]`. A layer whose keys are
    also its values has one buffer."""

    def __init__(self, layers: Sequence[tuple[torch.Tensor, ...]]) -> None:
        self.layers = layers
        self.dtype = layers[0][0].dtype if layers else torch.float32
        addresses = [(parts[0].data_ptr(), parts[-1].data_ptr(), parts[0].shape[2], 0) for parts in layers]
        self._addresses = np.array(addresses, CACHE_LAYER)

    @property
    def addresses(self) -> NDArray[np.void]:
        return self._addresses

    def read(self, layer: int, rows: Index, slots: Index, heads: Index = slice(None)) -> list[torch.Tensor]:
        parts = [decode(part[rows, heads, slots]) for part in self.layers[layer]]
        return [parts[0], parts[-1]]

    def locate(self, table: Table) -> torch.Tensor:
        return torch.from_numpy(np.stack([table["row"], table["slot"]])).to(self.layers[0][0].device)

    def write(self, layer: int, places: torch.Tensor, new: torch.Tensor) -> None:
        rows, slots = places
        for part, values in zip(self.layers[layer], encode(new, self.dtype).unbind(1), strict=False):
            part[rows, :, slots] = values

    def clear(self, rows: Index, slots: Index) -> None:
        for part in (part for layer in self.layers for part in layer):
            part[rows, :, slots] = 0
