"""The activation buffers that every block of a pass shares."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

import torch

from ..batching.step import Step
from ..cache.dense import CacheShape
from ..cache.layout import CacheLayout
from ..cache.view import DenseView
from ..cached import cached_property
from ..system import huge_pages

Buffer = tuple[str, int]
"""A name and a width. Buffers of one name share their memory, so layers of different sizes cost only the largest."""


class Arena:
    """fp32 rows for up to `capacity` tokens, and the step that describes them."""

    def __init__(
        self, capacity: int, width: int, buffers: Iterable[Buffer], layout: CacheLayout, rotary_dims: Sequence[int]
    ) -> None:
        self.capacity, device = capacity, layout.device
        self.step = _step(capacity, layout.kv_shapes, device, rotary_dims, layout.recurrent_bytes > 0)
        self.cross_step = _step(capacity, layout.encoder_shapes, device) if layout.encoder_shapes else None
        """A step of the same tokens, whose cache is the encoder's keys and values."""
        self.windowed_step = self.step
        """The step that attention reads in the layers with a window. It differs only after `own_windowed_step`."""
        self.deepstack: torch.Tensor | None = None
        """`[layers, capacity, width]`, if this step adds something to the outputs of its first layers."""
        self._layout = layout
        self._deepstacks: dict[int, torch.Tensor] = {}
        self.hidden = huge_pages.empty((capacity, width), torch.float32, device)
        self.middle = huge_pages.empty((capacity, width), torch.float32, device)
        """The residual stream between a block's sublayers."""
        self.branch = huge_pages.empty((capacity, width), torch.float32, device)
        """A sublayer's result, if a norm or a scale comes before it joins the stream."""

        self._buffers: dict[Buffer, torch.Tensor] = {}
        for name, same_name in groupby(sorted(set(buffers)), itemgetter(0)):
            views = _overlaid([(capacity, size) for _, size in same_name], torch.float32, device)
            self._buffers |= {(name, view.shape[1]): view for view in views}
        self.scratch_cache = scratch_cache(layout, 1, capacity)

    def __getitem__(self, buffer: Buffer) -> torch.Tensor:
        return self._buffers[buffer]

    @property
    def steps(self) -> set[Step]:
        return {self.step, self.windowed_step, self.cross_step or self.step}

    @property
    def needs_no_cache(self) -> bool:
        """Whether the step is an encoder's pass, in which a layer's keys and values are read only by that layer."""
        return self.step.two_sided and self.step.cache is self.scratch_cache and not self._layout.states.shared_kv

    @property
    def plan_key(self) -> tuple[bool, int, bool]:
        """The optional inputs that this step has. A recorded plan serves only steps with the same ones."""
        deepstack = 0 if self.deepstack is None else len(self.deepstack)
        return self.windowed_step is not self.step, deepstack, self.needs_no_cache

    def own_windowed_step(self) -> Step:
        """Give the layers with a window their own key ranges until `release`. Return the step to load those into."""
        self.windowed_step = self._spare_step
        return self.windowed_step

    def deepstack_of(self, layers: int) -> torch.Tensor:
        """Return `deepstack`. The first call of a step fills it with zeros."""
        if self.deepstack is None:
            if layers not in self._deepstacks:
                with torch.inference_mode(False):
                    self._deepstacks[layers] = self.hidden.new_empty(layers, *self.hidden.shape)
            self.deepstack = self._deepstacks[layers].zero_()
        return self.deepstack

    def release(self) -> None:
        """End a step: drop its optional inputs, and the references to its caller's cache and mask."""
        for step in self.steps:
            step.release()
        self.windowed_step, self.deepstack = self.step, None

    @cached_property
    def _spare_step(self) -> Step:
        with torch.inference_mode(False):
            return _step(self.capacity, self._layout.kv_shapes, self._layout.device)


def scratch_cache(layout: CacheLayout, rows: int, slots: int) -> DenseView:
    """Return a KV cache for a pass that keeps none. Each layer overwrites the one before, unless that is shared."""
    sizes = [shape.size(rows, slots) for shape in layout.kv_shapes]

    def buffers() -> list[torch.Tensor]:
        views = _overlaid(sizes, layout.dtype, layout.device) if sizes else []
        for index in layout.states.shared_kv:
            views[index] = torch.empty_like(views[index])
        for view in set(views):  # Attention prefetches past its last key, which is slow in an untouched page.
            view.zero_()
        return views

    layers = zip(layout.kv_shapes, buffers(), buffers(), strict=True)
    return DenseView([(keys, values)[: shape.parts] for shape, keys, values in layers])


def _step(
    capacity: int,
    shapes: Sequence[CacheShape],
    device: torch.device,
    rotary_dims: Sequence[int] = (),
    recurrent: bool = False,
) -> Step:
    kv_heads = min((shape.kv_heads for shape in shapes), default=1)
    return Step(capacity, len(shapes), device, rotary_dims, kv_heads, recurrent)


def _overlaid(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Return tensors of these shapes that all begin at the same address."""
    memory = huge_pages.empty((max(map(math.prod, shapes)),), dtype, device)
    views = {shape: memory[: math.prod(shape)].view(shape) for shape in set(shapes)}
    return [views[shape] for shape in shapes]
