"""`MediaSpan`: the tokens of a prompt that stand for one image, one video frame or one sound."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
import xxhash

from ..batching.features import Features
from ..cached import cached_property

Bidirectional = Literal["none", "windowed", "all"]


@dataclass(frozen=True, eq=False)
class MediaSpan:
    start: int
    stop: int
    features: Features
    bidirectional: Bidirectional = "none"
    """The layers in which its tokens also see the later ones of the span: none, those with a window, or all."""
    position_shift: int = 0
    """Added to the positions of all later tokens. Under multi-axis RoPE an image takes fewer positions than tokens."""

    @cached_property
    def digest(self) -> int:
        """A hash of all that the cached keys and values depend on."""
        return digest_of(self.features, repr((self.bidirectional, self.position_shift)))


def digest_of(tensors: Iterable[torch.Tensor], description: str) -> int:
    """Hash tensors, with their shapes and dtypes, and a text to 128 bits."""
    state = xxhash.xxh3_128(description.encode())
    for tensor in tensors:
        state.update(repr((tensor.shape, tensor.dtype)).encode())
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.intdigest()
