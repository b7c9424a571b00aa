"""The dense cache of a `forward`, which belongs to its caller: a buffer for each layer that grows geometrically."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from .kv_format import decode, encode, head_size, slot_size
from .recurrent import RecurrentState
from .view import DenseView


@dataclass(frozen=True)
class CacheShape:
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    def size(self, rows: int, slots: int) -> tuple[int, ...]:
        """Return the shape of a buffer of keys, or of values."""
        return rows, self.kv_heads, slots, slot_size(self.head_size, self.dtype)

    @property
    def slot_bytes(self) -> int:
        """The size of one token's key and value."""
        return 2 * math.prod(self.size(1, 1)) * self.dtype.itemsize


class CacheBuffer:
    """A `[rows, kv_heads, length, head_size]` tensor with room to lengthen.

    Memory that a caller has seen is never written again: as with transformers' own cache, they may keep it.
    """

    buffer: torch.Tensor | None = None
    length = 0
    shared = False

    def __getstate__(self) -> dict[str, object]:
        return {"buffer": self.get(), "length": self.length, "shared": True}

    def get(self) -> torch.Tensor | None:
        """Return the contents as a floating tensor with no spare room. It is the same tensor until the next change."""
        if self.buffer is not None and self.buffer.dtype == torch.int8:
            self.buffer = decode(self.buffer[:, :, : self.length])
        elif self.buffer is not None and self.buffer.shape[2] != self.length:
            self.buffer = self.buffer[:, :, : self.length].clone(memory_format=torch.contiguous_format)
        self.shared = True
        return self.buffer

    def set(self, value: torch.Tensor | None) -> None:
        if value is None or value.shape == (0,):
            self.buffer, self.length = None, 0
            return
        if value.dim() != 4:
            raise ValueError(
                f"Cached keys and values are [batch, KV heads, length, head size], not {list(value.shape)}"
            )
        if not value.is_floating_point():
            raise ValueError(f"Cached keys and values are floating, not {value.dtype}: kv_dtype='int8' quantizes them")
        self.buffer, self.length, self.shared = value, value.shape[2], True

    def select_rows(self, rows: torch.Tensor) -> None:
        """Like `set(get()[rows])`, with one copy and the spare room kept."""
        if (old := self.buffer) is not None and self.length:
            self.buffer, self.shared = old.new_empty(len(rows), *old.shape[1:]), False
            self.buffer[:, :, : self.length] = old[:, :, : self.length].index_select(0, rows.to(old.device))

    def reserve(self, shape: CacheShape, rows: int, slots: int) -> torch.Tensor:
        """Return the buffer, with at least `slots` slots. A filled one of another shape is refused."""
        old = self.buffer if self.length else None
        if old is not None:
            found = (old.shape[0], old.shape[1], head_size(old))
            if found != (wanted := (rows, shape.kv_heads, shape.head_size)):
                raise ValueError(f"The cache holds (batch, KV heads, head size) = {found}; this call needs {wanted}")
            writable = not self.shared and (not old.is_inference() or torch.is_inference_mode_enabled())
            if old.shape[2] >= slots and old.dtype == shape.dtype and old.device == shape.device and writable:
                return old
            slots = max(slots, self.length * 3 // 2 + 16)
        new = torch.empty(shape.size(rows, slots), dtype=shape.dtype, device=shape.device)
        if old is not None:
            new[:, :, : self.length] = encode(old.detach()[:, :, : self.length], shape.dtype)
        self.buffer, self.shared = new, False
        return new


class RecurrentStore(Protocol):
    """Where a caller's cache keeps its recurrent states."""

    @property
    def length(self) -> int: ...

    def read(self, rows: int) -> list[RecurrentState | None]: ...

    def write(self, states: Sequence[RecurrentState | None], length: int) -> None: ...


class KVCache:
    """The keys and values of every attention layer, and the recurrent states if the model has any."""

    def __init__(
        self, layers: Sequence[tuple[CacheBuffer, CacheBuffer]], recurrent: RecurrentStore | None = None
    ) -> None:
        self.layers, self.recurrent = layers, recurrent
        lengths = {part.length for layer in layers for part in layer}
        if len(lengths) > 1:
            raise ValueError(f"The cache's layers have different lengths: {sorted(lengths)}")

    @classmethod
    def empty(cls, layers: int) -> "KVCache":
        return cls([(CacheBuffer(), CacheBuffer()) for _ in range(layers)])

    @property
    def length(self) -> int:
        if self.layers:
            return self.layers[0][0].length
        return self.recurrent.length if self.recurrent else 0

    def missing_bytes(self, shapes: Sequence[CacheShape], rows: int, slots: int) -> int:
        """Return the least that `reserve` will add to the memory in use."""
        first = self.layers[0][0] if self.layers else CacheBuffer()
        missing = max(slots - (0 if first.buffer is None or first.shared else first.buffer.shape[2]), 0)
        return rows * missing * sum(shape.slot_bytes for shape in shapes) if missing else 0

    def reserve(self, shapes: Sequence[CacheShape], rows: int, slots: int) -> DenseView:
        """Return every layer's buffers, with at least `slots` slots. There is a shape for each layer."""
        buffers = []
        for (keys, values), shape in zip(self.layers, shapes, strict=True):
            pair = keys.reserve(shape, rows, slots), values.reserve(shape, rows, slots)
            if pair[0].shape[2] != pair[1].shape[2]:  # Kernels take one capacity for both.
                keys.buffer, values.buffer = (part[:, :, :slots].contiguous() for part in pair)
                pair = keys.buffer, values.buffer
            buffers.append(pair)
        return DenseView(buffers)

    def commit(self, view: DenseView, length: int, states: Sequence[RecurrentState | None] = ()) -> None:
        """Take over the results of a pass over `view`. A pass that fails before this leaves the cache as it was.

        A caller who read the cache meanwhile was given a shorter copy, so the written buffers are put back.
        """
        for layer, buffers in zip(self.layers, view.layers, strict=True):
            for part, buffer in zip(layer, buffers, strict=True):
                if part.buffer is not buffer:
                    part.buffer, part.shared = buffer, False
                part.length = length
        if self.recurrent is not None:
            self.recurrent.write(states, length)
