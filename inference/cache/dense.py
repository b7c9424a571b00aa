"""The dense cache of a `forward`, which belongs to its caller: a buffer for each layer that grows geometrically."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from ..spec import PagedKV
from .kv_format import decode, encode, head_size, slot_size
from .recurrent import RecurrentState
from .view import DenseView


@dataclass(frozen=True)
class CacheShape:
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    latent_size: int = 0
    """As in `PagedKV`: if above 0, the keys are also the values."""

    @classmethod
    def of(cls, state: PagedKV, dtype: torch.dtype, device: torch.device) -> "CacheShape":
        return cls(state.kv_heads, state.head_size, dtype, device, state.latent_size)

    @property
    def parts(self) -> int:
        """The number of buffers in a layer: one for the keys and one for the values, or one for both."""
        return 1 if self.latent_size else 2

    def size(self, rows: int, slots: int) -> tuple[int, ...]:
        """Return the shape of a buffer of keys, or of values."""
        return rows, self.kv_heads, slots, slot_size(self.head_size, self.dtype)

    @property
    def slot_bytes(self) -> int:
        """The size of one token's key and value."""
        return self.parts * math.prod(self.size(1, 1)) * self.dtype.itemsize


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

    def check(self, shape: CacheShape, rows: int) -> None:
        if self.buffer is not None and self.length:
            found = (*self.buffer.shape[:2], head_size(self.buffer))
            if found != (wanted := (rows, shape.kv_heads, shape.head_size)):
                raise ValueError(f"The cache holds (batch, KV heads, head size) = {found}; this call needs {wanted}")

    def reserve(self, shape: CacheShape, rows: int, slots: int) -> torch.Tensor:
        """Return the buffer, with at least `slots` slots. A filled one of another shape is refused."""
        self.check(shape, rows)
        old = self.buffer if self.length else None
        if old is not None:
            writable = not self.shared and (not old.is_inference() or torch.is_inference_mode_enabled())
            if old.shape[2] >= slots and old.dtype == shape.dtype and old.device == shape.device and writable:
                return old
            slots = max(slots, self.length * 3 // 2 + 16)
        new = torch.empty(shape.size(rows, slots), dtype=shape.dtype, device=shape.device)
        if old is not None:
            new[:, :, : self.length] = encode(old.detach()[:, :, : self.length], shape.dtype)
        self.buffer, self.shared = new, False
        return new


class LayerBuffers:
    """One layer of a dense cache.

    For latent attention, a caller sees the latents as the keys and the rotated channels as the values, as in
    transformers. The kernels need both in one buffer, so the layer changes to whichever form was last asked for.
    """

    _latent_size = 0

    def __init__(self) -> None:
        self.parts: tuple[CacheBuffer, ...] = CacheBuffer(), CacheBuffer()

    def keys_and_values(self) -> tuple[CacheBuffer, ...]:
        """Return the two buffers that a caller sees."""
        if len(self.parts) == 1:
            joined, parts = self.parts[0].get(), (CacheBuffer(), CacheBuffer())
            if joined is not None:
                parts[0].set(joined[..., -self._latent_size :].contiguous())
                parts[1].set(joined[..., : -self._latent_size].contiguous())
            self.parts = parts
        return self.parts

    def reserve(self, shape: CacheShape, rows: int, slots: int) -> tuple[torch.Tensor, ...]:
        """Return the buffers that the kernels use, with at least `slots` slots."""
        if shape.latent_size != self._latent_size:
            self.keys_and_values()
        if len(self.parts) > shape.parts:
            self._join(shape, rows)
        buffers = [part.reserve(shape, rows, slots) for part in self.parts]
        if buffers[0].shape[2] != buffers[-1].shape[2]:  # Kernels take one capacity for both.
            for index, part in enumerate(self.parts):
                part.buffer = buffers[index] = buffers[index][:, :, :slots].contiguous()
        return tuple(buffers)

    def commit(self, buffers: Sequence[torch.Tensor], length: int) -> None:
        """Take over the buffers that a pass has written. A caller who read the layer meanwhile was given a copy."""
        if len(self.parts) > len(buffers):
            self.parts = (CacheBuffer(),)
        for part, buffer in zip(self.parts, buffers, strict=True):
            if part.buffer is not buffer:
                part.buffer, part.shared = buffer, False
            part.length = length

    def _join(self, shape: CacheShape, rows: int) -> None:
        (latents, rotated), joined = self.parts, CacheBuffer()
        latents.check(replace(shape, head_size=shape.latent_size), rows)
        rotated.check(replace(shape, head_size=shape.head_size - shape.latent_size), rows)
        if latents.length:
            joined.set(torch.cat([values for values in (rotated.get(), latents.get()) if values is not None], -1))
        self.parts, self._latent_size = (joined,), shape.latent_size


class RecurrentStore(Protocol):
    """Where a caller's cache keeps its recurrent states."""

    @property
    def length(self) -> int: ...

    def read(self, rows: int) -> list[RecurrentState | None]: ...

    def write(self, states: Sequence[RecurrentState | None], length: int) -> None: ...


class KVCache:
    """The keys and values of every attention layer, and the recurrent states if the model has any."""

    def __init__(self, layers: Sequence[LayerBuffers], recurrent: RecurrentStore | None = None) -> None:
        self.layers, self.recurrent = layers, recurrent
        lengths = {part.length for layer in layers for part in layer.parts}
        if len(lengths) > 1:
            raise ValueError(f"The cache's layers have different lengths: {sorted(lengths)}")

    @classmethod
    def empty(cls, layers: int) -> "KVCache":
        return cls([LayerBuffers() for _ in range(layers)])

    @property
    def length(self) -> int:
        if self.layers:
            return self.layers[0].parts[0].length
        return self.recurrent.length if self.recurrent else 0

    def missing_bytes(self, shapes: Sequence[CacheShape], rows: int, slots: int) -> int:
        """Return the least that `reserve` will add to the memory in use."""
        first = self.layers[0].parts[0] if self.layers else CacheBuffer()
        missing = max(slots - (0 if first.buffer is None or first.shared else first.buffer.shape[2]), 0)
        return rows * missing * sum(shape.slot_bytes for shape in shapes) if missing else 0

    def reserve(self, shapes: Sequence[CacheShape], rows: int, slots: int) -> DenseView:
        """Return every layer's buffers, with at least `slots` slots. There is a shape for each layer."""
        return DenseView([layer.reserve(shape, rows, slots) for layer, shape in zip(self.layers, shapes, strict=True)])

    def commit(self, view: DenseView, length: int, states: Sequence[RecurrentState | None] = ()) -> None:
        """Take over the results of a pass over `view`. A pass that fails before this leaves the cache as it was."""
        for layer, buffers in zip(self.layers, view.layers, strict=True):
            layer.commit(buffers, length)
        if self.recurrent is not None:
            self.recurrent.write(states, length)
