"""What changes between replays of a plan, held where kernels can read it. The structs are in params/step.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..cache.recurrent import StateLinks
from ..cache.view import CacheView, DenseView
from ..runtime import backend
from ..runtime.abi import CACHE_LAYER, STATE_LINK, STEP, TOKEN, Table
from ..runtime.transfer import upload
from .adapters import StepAdapters
from .attention_schedule import Pieces

Integers = NDArray[np.int64]
_ROUND_ROWS = 64


def extremes(values: Integers) -> tuple[int, int]:
    """Return the minimum and the maximum, or zeros if there are none.

    Between two steps the weights have pushed all code out of the processor's caches, and numpy's reductions then cost
    tens of microseconds however few the values are.
    """
    if values.size > 64:
        return int(values.min()), int(values.max())
    few = values.ravel().tolist() or [0]
    return min(few), max(few)


def check_range(name: str, values: Integers, count: int, what: str) -> None:
    minimum, maximum = extremes(values)
    if minimum < 0 or maximum >= count:
        wrong = minimum if minimum < 0 else maximum
        raise ValueError(f"{name} is out of range: {wrong} was given, and the model has {count} {what}")


_NO_CACHE = DenseView([])


@dataclass(frozen=True)
class DenseMask:
    """A mask that key ranges cannot express. A step that has one holds every token of its batch, padding too."""

    bias: torch.Tensor
    """Additive, and broadcastable to `[B, heads, Q, K]`."""
    causal: bool
    windowed: bool
    """Whether the layers' windows still apply. A caller's 4-D mask replaces them and the causal mask."""
    key_positions: torch.Tensor
    """`[B, K]`, for ALiBi."""
    probabilities: list[torch.Tensor] | None = None
    """If given, each layer appends its attention weights."""
    local_bias: torch.Tensor | None = None
    """If given, it takes the place of `bias` in the layers that have a window."""


class Step:
    """Room for `capacity` tokens, in one buffer so that one copy takes it to the device. Its addresses never change."""

    def __init__(
        self,
        capacity: int,
        layers: int,
        device: torch.device,
        rotary_dims: Sequence[int] = (),
        kv_heads: int = 1,
        recurrent: bool = False,
    ) -> None:
        on_cuda = backend.kind(device) == "cuda"
        self.cut = Pieces(capacity, kv_heads, backend.multiprocessors(device)) if on_cuda else None
        sizes = [STEP.itemsize, layers * CACHE_LAYER.itemsize, capacity * TOKEN.itemsize]
        sizes += [capacity * STATE_LINK.itemsize * recurrent, self.cut.nbytes if self.cut else 0]
        sizes += [capacity * dim * 4 for dim in rotary_dims]
        self._host = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu")
        self._on_device = self._host.to(device)

        self.header, cache_layers, tokens, self.state_links, self.pieces, *cos_sin = self._on_device.split(sizes)
        self.cache_layers = cache_layers.view(layers, CACHE_LAYER.itemsize)
        self.tokens = tokens.view(torch.int64).view(capacity, TOKEN.itemsize // 8)
        self.cos_sin = [part.view(torch.float32).view(capacity, -1) for part in cos_sin]
        """For each rotary embedding, `[capacity, rotary_dim]`: each token's cosines, then its sines."""

        header, addresses, table, links, pieces, *tables = (part.numpy() for part in self._host.split(sizes))
        # Copying bytes is several times as fast as numpy's assignment of records, which goes field by field.
        self._header, self._address_bytes, self._table_bytes = header.view(np.int64), addresses.data, table.data
        self._table, self._pieces = table.view(TOKEN), pieces.view(np.int32).reshape(-1, 4)
        self._links = links.view(STATE_LINK)
        self._cos_sin = [part.view(np.float32).reshape(capacity, -1) for part in tables]
        self.count, self.two_sided, self._decoded = 0, False, -1
        self.cache: CacheView = _NO_CACHE
        self.dense: DenseMask | None = None
        self.links: StateLinks | None = None
        self.adapters = StepAdapters(capacity, device)
        self.derived: dict[object, Any] = {}
        """What one layer works out from the current tokens and the others can use again."""

    @property
    def table(self) -> Table:
        """The current tokens, on the host."""
        return self._table[: self.count]

    @property
    def only_decodes(self) -> bool:
        """Whether a scheduler made this step, and put no prefill token in it."""
        return self._decoded == self.count

    @property
    def rounded_count(self) -> int:
        """The token count, rounded up for work whose size a CUDA graph fixes, so that few graphs serve all steps."""
        return min(self.count + -self.count % _ROUND_ROWS, len(self._table))

    def column(self, name: str) -> torch.Tensor:
        """Return one field of the current tokens, on the device."""
        return self.tokens[: self.count, (TOKEN.names or ()).index(name)]

    def load(
        self,
        table: Table,
        cache: CacheView | None = None,
        cos_sin: Sequence[NDArray[np.float32]] = (),
        dense: DenseMask | None = None,
        two_sided: bool = False,
        decoded: int = -1,
        links: StateLinks | None = None,
    ) -> None:
        """Set the tokens. The caller has checked that every index in `table` lies inside what it points into."""
        self.count, self.cache, self.dense = len(table), cache or _NO_CACHE, dense
        self.derived.clear()
        self.two_sided, self._decoded = two_sided, decoded
        self._header[:] = self.count, two_sided, decoded
        self._address_bytes[:] = cache.addresses.tobytes() if cache else bytes(len(self._address_bytes))
        self._table_bytes[: table.nbytes] = table.tobytes()
        self.links = links
        if links is not None:
            self._links[: self.count] = links.table
        for buffer, values in zip(self._cos_sin, cos_sin, strict=False):
            buffer[: self.count] = values
        self._upload()

    def set_rotation(self, rows: slice | torch.Tensor, cos_sin: torch.Tensor) -> None:
        """After `load`, replace some tokens' cosines and sines of the first rotary embedding."""
        torch.from_numpy(self._cos_sin[0])[rows] = cos_sin.to("cpu", torch.float32)
        if self._on_device is not self._host:
            upload(self._host, self._on_device)

    def narrow(self, count: int) -> None:
        """Keep only the first `count` tokens, which are all decode tokens."""
        self.count = self._decoded = self._header[0] = self._header[2] = count
        self.adapters.narrow(count)
        self.derived.clear()
        self._upload()

    def _upload(self) -> None:
        if self.cut is not None:
            self.cut.write(self.table, self._decoded, self._pieces)
        if self._on_device is not self._host:
            upload(self._host, self._on_device)

    def release(self) -> None:
        """Drop the references to the caller's cache and mask."""
        self.count, self.cache, self.dense, self.links = 0, _NO_CACHE, None, None
        self.adapters.load(None)
        self.derived.clear()
