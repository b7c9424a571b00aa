"""The activation buffers that every block of a pass shares."""

from functools import partial

import torch

from ..ops.plan.attention import Heads
from ..runtime import huge_pages
from ..runtime.step import CacheView, Step
from .storage import Storage


class Arena:
    """fp32 rows for up to `capacity` tokens, and the step that describes them."""

    def __init__(self, capacity: int, storage: Storage, heads: Heads, layers: int, inner: int, outer: int) -> None:
        """`inner` is this rank's MLP width; `outer` is the width of the word embeddings and of the output."""
        config = storage.config
        self.capacity = capacity
        self.step = Step(capacity, layers, storage.device, max(config.rotary_dim, 0))
        new = partial(huge_pages.empty, dtype=torch.float32, device=storage.device)
        self.hidden = new((capacity, config.hidden_size))
        self.middle = new((capacity, config.hidden_size))
        self.qkv = new((capacity, heads.qkv_width))
        self.context = new((capacity, heads.queries * heads.size))
        self.inner = new((capacity, inner))
        self.outer = self.hidden if outer == config.hidden_size else new((capacity, outer))
        keys, values = (new((1, heads.kv, capacity, heads.size), dtype=storage.dtype) for _ in range(2))
        self.passing_cache = CacheView([(keys, values)] * layers)
        """For a pass that keeps no cache: every layer overwrites the one before."""
