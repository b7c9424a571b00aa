"""What an op keeps of a sequence between steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PagedKV:
    """The state of self-attention: a key and a value for each token so far, or for the last `window` tokens."""

    kv_heads: int
    head_size: int
    window: int = 0
    latent_size: int = 0
    """If above 0, this is the state of latent attention, whose keys are also its values and are stored once. Each key
    is its rotated channels, and then a latent of this size."""


@dataclass(frozen=True)
class SharedKV:
    """The state of attention that has no keys and values of its own, and reads those of an earlier layer."""

    source_layer: int


@dataclass(frozen=True)
class EncoderKV:
    """The state of cross-attention: a key and a value for each token of the encoder's output. It is written once."""

    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Recurrent:
    """A state whose size does not depend on the number of tokens: fp32 tensors of these shapes."""

    shapes: tuple[tuple[int, ...], ...]
    """A convolution's last inputs, `[taps, channels]`, and then any scan's `[heads, value size, key size]`."""
    transposed_in_cache: bool = False
    """A transformers cache keeps the scan's state as `[heads, key size, value size]`."""


State = PagedKV | SharedKV | EncoderKV | Recurrent
"""What an op keeps of a sequence between steps."""
