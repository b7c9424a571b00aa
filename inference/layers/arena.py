"""The activation buffers that every block of a pass shares."""

import math
from collections.abc import Iterable, Sequence

import torch

from ..batching.step import Step
from ..cache.dense import CacheShape
from ..cache.view import DenseView
from ..system import huge_pages

Buffer = tuple[str, int]
"""A name and a width. Those of one name share their memory, so layers of different sizes cost only the largest."""


class Arena:
    """fp32 rows for up to `capacity` tokens, and the step that describes them."""

    def __init__(
        self,
        capacity: int,
        width: int,
        buffers: Iterable[Buffer],
        caches: Sequence[CacheShape],
        rotary_dims: Sequence[int],
        reads_encoder: bool = False,
    ) -> None:
        """There is one of `caches` for each layer."""
        device, dtype = caches[0].device, caches[0].dtype
        self.capacity = capacity
        kv_heads = min(each.kv_heads for each in caches)
        self.step = Step(capacity, len(caches), device, rotary_dims, kv_heads)
        self.cross_step = Step(capacity, len(caches), device, (), kv_heads) if reads_encoder else None
        """The same tokens, with the encoder's keys and values for a cache."""
        self.steps = [self.step] if self.cross_step is None else [self.step, self.cross_step]
        self.hidden = huge_pages.empty((capacity, width), torch.float32, device)
        self.middle = huge_pages.empty((capacity, width), torch.float32, device)
        """The residual stream between a block's sublayers."""
        self.branch = huge_pages.empty((capacity, width), torch.float32, device)
        """A sublayer's result, if a norm or a scale comes before it joins the stream."""

        self._buffers: dict[Buffer, torch.Tensor] = {}
        wanted = set(buffers)
        for name in sorted({name for name, _ in wanted}):
            views = _overlaid([(capacity, size) for each, size in wanted if each == name], torch.float32, device)
            self._buffers |= {(name, view.shape[1]): view for view in views}

        shapes = [each.size(1, capacity) for each in caches]
        keys, values = _overlaid(shapes, dtype, device), _overlaid(shapes, dtype, device)
        for part in {*keys, *values}:  # Attention prefetches past its last key, which is slow in an untouched page.
            part.zero_()
        self.passing_cache = DenseView(list(zip(keys, values, strict=True)))
        """For a pass that keeps no cache: every layer overwrites the one before."""

    def __getitem__(self, buffer: Buffer) -> torch.Tensor:
        return self._buffers[buffer]


def _overlaid(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    memory = huge_pages.empty((max(map(math.prod, shapes)),), dtype, device)
    views = {shape: memory[: math.prod(shape)].view(shape) for shape in set(shapes)}
    return [views[shape] for shape in shapes]
