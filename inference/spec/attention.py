"""Self-attention and cross-attention, and their ways of encoding positions."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from .audio import SinusoidalPositions
from .state import EncoderKV, PagedKV, SharedKV
from .weights import NormSpec, Ref


@dataclass(frozen=True)
class Frequencies:
    """RoPE's angle per position for each pair of channels, and the factor on the cosines and sines."""

    angles: tuple[float, ...]
    factor: float = 1.0


@dataclass(frozen=True)
class RopeSpec:
    """A rotary position embedding. `theta` is only reported: the frequencies already follow it, and any scaling."""

    theta: float
    frequencies: Frequencies
    interleaved: bool = False
    """Whether neighbouring channels are rotated as pairs, rather than the two halves of a head."""
    long_after: int | None = None
    long_frequencies: Frequencies | None = None
    """The frequencies that longrope uses in a pass with more than `long_after` positions."""
    axes: tuple[int, ...] | None = None
    """For multi-axis RoPE, the axis of a token's position (time, height or width) that each pair of channels takes."""

    @classmethod
    def plain(cls, dim: int, theta: float, interleaved: bool = False) -> "RopeSpec":
        if dim % 2:
            raise ValueError(f"rotary_dim={dim} must be even")
        exponents = torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim
        return cls(theta, Frequencies(tuple((1 / theta**exponents).tolist())), interleaved)

    @classmethod
    def given(cls, dim: int) -> "RopeSpec":
        """Describe a rotation whose cosines and sines come with the input. Only the self-check uses its frequencies."""
        return cls.plain(dim, theta=100.0)

    @property
    def dim(self) -> int:
        """How many channels of each head it rotates."""
        return 2 * len(self.frequencies.angles)


@dataclass(frozen=True)
class QkNorm:
    """The norms of the queries and of the keys, before they are rotated."""

    queries: NormSpec
    keys: NormSpec | None
    """None in a layer that has no keys of its own."""
    scope: Literal["head", "own_gain", "all_heads"] = "head"
    """Each head by itself, all with one gain; each with a gain of its own; or one RMSNorm over all heads together."""

    def __post_init__(self) -> None:
        if self.keys and (self.queries.kind, self.queries.epsilon) != (self.keys.kind, self.keys.epsilon):
            raise ValueError("The query and key norms must have one kind and one epsilon")
        if self.scope == "all_heads" and self.queries.kind != "rms_norm":
            raise ValueError("A norm over all heads must be an RMSNorm")


@dataclass(frozen=True)
class RelativeBias:
    """A learned score for each head and distance, from an embedding table of `[buckets, heads]`."""

    path: str
    buckets: tuple[int, ...]
    """The table's row for each key slot less query slot, from -n to n. Greater distances count as those at the ends."""


@dataclass(frozen=True)
class DisentangledPositions:
    """Relative position embeddings, of `[buckets, width]`, that are projected to position queries and keys. The product
    of a query and a key gains that of the query and the position key, and that of the key and the position query."""

    path: str
    norm: NormSpec | None
    """The norm of the embeddings."""
    buckets: tuple[int, ...]
    """As in `RelativeBias`, and never rising."""
    projection: Ref | None = None
    """All position query heads, then all position key heads. If None, the layer's `qkv` projects the embeddings."""


@dataclass(frozen=True)
class AttentionSpec:
    name: ClassVar[str] = "attention"

    qkv: Ref
    """All query heads, then all key heads, all value heads, and the rows of any output gate. With a `kv_source` it has
    no key or value heads, and with `values_from_keys` no value heads."""
    out: Ref
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    """How many keys a query sees, its own included; in a pass that is not causal, how many on each side. 0 for all."""
    rope: int | None = None
    """An index into the stack's `ropes`."""
    alibi: bool = False
    relative_bias: RelativeBias | None = None
    soft_cap: float = 0.0
    """If above 0, a scaled product `s` becomes `soft_cap * tanh(s / soft_cap)`."""
    qk_norm: QkNorm | None = None
    clip: float = 0.0
    """If above 0, the bound on queries, keys and values, after their norms."""
    kv_source: int | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""
    output_gate: Literal["channel", "head"] | None = None
    """A sigmoid gate on the result, before the output projection: one for each channel, or for each query head."""
    sinks: Ref | None = None
    """A learned logit for each head, which joins the softmax's denominator and has no value."""
    value_norm_epsilon: float | None = None
    """If not None, each value head passes through an RMSNorm without a gain."""
    values_from_keys: bool = False
    """The values are the key projection, taken before the keys' norm and rotation."""
    query_growth: tuple[float, int] | None = None
    """With `(beta, period)`, a query at position p is multiplied by `1 + beta * log(1 + p // period)`."""
    disentangled: DisentangledPositions | SinusoidalPositions | None = None
    """Only for an encoder, whose steps hold whole sequences."""
    masks_padded_queries: bool = False
    """A padded token weighs all the values of its row equally, those of padding too. Only for an encoder."""

    def __post_init__(self) -> None:
        if min(self.heads, self.kv_heads, self.head_size) < 1 or self.heads % self.kv_heads:
            raise ValueError(f"Cannot group heads={self.heads} of size {self.head_size} over num_kv={self.kv_heads}")
        if self.qk_norm is not None and self.qk_norm.keys is None and self.kv_source is None:
            raise ValueError("A layer with keys of its own must norm them if it norms its queries")
        if self.sinks is not None and self.alibi:
            raise ValueError("Attention sinks cannot be combined with ALiBi")
        if (self.disentangled or self.masks_padded_queries) and self.heads != self.kv_heads:
            raise ValueError("Disentangled attention and masked queries need a KV head for each query head")
        if self.disentangled and self.relative_bias:
            raise ValueError("Disentangled attention cannot be combined with a relative bias")

    @property
    def gate_size(self) -> int:
        """How many rows of `qkv` each query head's output gate has."""
        return {None: 0, "head": 1, "channel": self.head_size}[self.output_gate]

    @property
    def state(self) -> PagedKV | SharedKV:
        if self.kv_source is not None:
            return SharedKV(self.kv_source)
        return PagedKV(self.kv_heads, self.head_size, self.window)


@dataclass(frozen=True)
class CrossAttentionSpec:
    """Attention to an encoder's output."""

    name: ClassVar[str] = "cross_attention"

    query: Ref
    kv: Ref
    """All key heads, then all value heads."""
    out: Ref
    heads: int
    kv_heads: int
    head_size: int
    scale: float

    @property
    def state(self) -> EncoderKV:
        return EncoderKV(self.kv_heads, self.head_size)
