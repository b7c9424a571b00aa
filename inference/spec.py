"""What a model computes, layer by layer, and where a checkpoint keeps each weight.

A spec is frozen, and holds only numbers and names. A family writes one; `weights` packs by it and `layers` runs it.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from .cached import cached_property
from .config import Activation


@dataclass(frozen=True)
class Ref:
    """The modules, by path, whose `weight` and `bias` are one of ours. Several are stacked by their output rows."""

    paths: tuple[str, ...]
    transposed: bool = False
    """The weight is `[inputs, outputs]`, as in Conv1D."""
    order: tuple[range, ...] | None = None
    """Our rows as runs of the stacked rows, if they are in another order."""
    parameter: str = "weight"
    """The name of the weight. If that has three axes, it holds a matrix for each expert, and those are stacked."""
    bias: bool = True
    """If false, any bias is left to the module."""


@dataclass(frozen=True)
class NormSpec:
    path: str | tuple[str, ...]
    """If it names several modules, their gains are concatenated."""
    kind: Literal["layer_norm", "rms_norm", "no_norm"]
    """A "no_norm" only multiplies by its gain, as a layer scale does."""
    epsilon: float
    zero_centered: bool = False
    """The gain is 1 + weight."""
    parameter: str = "weight"

    @property
    def ref(self) -> Ref:
        return Ref((self.path,) if isinstance(self.path, str) else self.path, parameter=self.parameter)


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

    @classmethod
    def plain(cls, dim: int, theta: float, interleaved: bool = False) -> "RopeSpec":
        if dim % 2:
            raise ValueError(f"rotary_dim={dim} must be even")
        exponents = torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim
        return cls(theta, Frequencies(tuple((1 / theta**exponents).tolist())), interleaved)

    @property
    def dim(self) -> int:
        """How many channels of each head it rotates."""
        return 2 * len(self.frequencies.angles)


@dataclass(frozen=True)
class QkNorm:
    """The norms of the queries and of the keys, before they are rotated."""

    queries: NormSpec
    keys: NormSpec
    scope: Literal["head", "own_gain", "all_heads"] = "head"
    """Each head by itself, all with one gain; each with a gain of its own; or one RMSNorm over all heads together."""

    def __post_init__(self) -> None:
        if (self.queries.kind, self.queries.epsilon) != (self.keys.kind, self.keys.epsilon):
            raise ValueError("The query and key norms must have one kind and one epsilon")
        if self.scope == "all_heads" and self.keys.kind != "rms_norm":
            raise ValueError("A norm over all heads must be an RMSNorm")


@dataclass(frozen=True)
class RelativeBias:
    """A learned score for each head and distance, from an embedding table of `[buckets, heads]`."""

    path: str
    buckets: tuple[int, ...]
    """The table's row for each key slot less query slot, from -n to n. Greater distances count as those at the ends."""


@dataclass(frozen=True)
class PagedKV:
    """The state of self-attention: a key and a value for each token so far, or for the last `window` tokens."""

    kv_heads: int
    head_size: int
    window: int = 0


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


State = PagedKV | SharedKV | EncoderKV | Recurrent
"""What an op keeps of a sequence between steps."""


@dataclass(frozen=True)
class AttentionSpec:
    name: ClassVar[str] = "attention"

    qkv: Ref
    """All query heads, then all key heads, then all value heads. With a `kv_source`, only the query heads."""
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

    def __post_init__(self) -> None:
        if min(self.heads, self.kv_heads, self.head_size) < 1 or self.heads % self.kv_heads:
            raise ValueError(f"Cannot group heads={self.heads} of size {self.head_size} over num_kv={self.kv_heads}")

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


@dataclass(frozen=True)
class ShortConvSpec:
    """A gated, causal, depthwise convolution over the tokens: `out(output_gate * conv(input_gate * x))`."""

    name: ClassVar[str] = "conv"

    project: Ref
    """The rows of the input gate, then those of the output gate, then those of x."""
    filters: Ref
    """A Conv1d whose weight is `[channels, 1, taps]`."""
    out: Ref
    channels: int
    taps: int

    @property
    def state(self) -> Recurrent:
        return Recurrent(((self.taps, self.channels),))


@dataclass(frozen=True)
class MlpSpec:
    name: ClassVar[str] = "mlp"
    state: ClassVar[None] = None

    up: Ref
    """If gated: the gate's rows, then the rows that they multiply."""
    down: Ref
    intermediate_size: int
    activation: Activation
    gated: bool = False
    overflows_fp16: bool = False
    """The inputs of `down` may overflow fp16. A GPU multiplies in the matrix's format, so `down` then stays fp32."""


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts: each token takes the `active` with the largest softmax of the router's logits."""

    name: ClassVar[str] = "moe"
    state: ClassVar[None] = None

    router: Ref
    """A row for each expert, then one for the shared expert's sigmoid gate."""
    expert: MlpSpec
    """The shape of one expert. Its two refs hold the matrices of all experts."""
    experts: int
    active: int
    normalize: bool = False
    """The weights of a token's experts sum to 1."""
    shared: MlpSpec | None = None
    """An expert that every token takes."""

    def __post_init__(self) -> None:
        if not 0 < self.active <= self.experts:
            raise ValueError(f"num_experts_per_tok={self.active} must be from 1 to the {self.experts} experts")


Op = AttentionSpec | CrossAttentionSpec | ShortConvSpec | MlpSpec | MoeSpec


@dataclass(frozen=True)
class Sublayer:
    """`x = post_norm(x + scale * out_norm(op(pre_norm(x))))`."""

    op: Op
    pre_norm: NormSpec | None = None
    post_norm: NormSpec | None = None
    reads_block_input: bool = False
    """A parallel residual: the op reads what its layer was given, not the sublayer before it."""
    out_norm: NormSpec | None = None
    scale: float = 1.0
    norms_residual: bool = False
    """What is added is `pre_norm(x)`, not `x`."""


Layer = tuple[Sublayer, ...]


@dataclass(frozen=True)
class EmbeddingSpec:
    """`norm(project(scale * tokens[id]) + positions[position] + types[type])`."""

    tokens: str | None = None
    """None if the stack is always given embeddings, as by a convolution."""
    positions: str | None = None
    types: str | None = None
    scale: float = 1.0
    norm: NormSpec | None = None
    project: Ref | None = None
    """The projection to the stack's width, if the token embeddings have another."""
    width: int = 0
    """If above 0, the tokens, positions, types and norm all have this width, and the projection comes last."""


@dataclass(frozen=True)
class StackSpec:
    hidden_size: int
    embedding: EmbeddingSpec
    layers: tuple[Layer, ...]
    causal: bool = True
    ropes: tuple[RopeSpec, ...] = ()
    final_norm: NormSpec | None = None
    project_out: Ref | None = None
    """The projection back to the width of the token embeddings."""

    def __post_init__(self) -> None:
        if not self.layers:
            raise ValueError("The model has no layers")
        for index, layer in enumerate(self.layers):
            if not layer:
                raise ValueError(f"Layer {index} has no sublayers")
            for attention in (sublayer.op for sublayer in layer if isinstance(sublayer.op, AttentionSpec)):
                if attention.rope is not None and (dim := self.ropes[attention.rope].dim) > attention.head_size:
                    raise ValueError(f"rotary_dim={dim} must be at most the head size, {attention.head_size}")
                if attention.kv_source is not None:
                    self._check_kv_source(index, attention, attention.kv_source)

    def _check_kv_source(self, index: int, reader: AttentionSpec, source_layer: int) -> None:
        states = [sublayer.op.state for sublayer in self.layers[source_layer]] if 0 <= source_layer < index else []
        sources = [state for state in states if isinstance(state, PagedKV)]
        if len(sources) != 1:
            raise ValueError(f"Layer {index} shares the KV of layer {source_layer}, which must be earlier and have one")
        (source,) = sources
        window_fits = not source.window or 0 < reader.window <= source.window
        if (source.kv_heads, source.head_size) != (reader.kv_heads, reader.head_size) or not window_fits:
            raise ValueError(f"Layer {index} needs other KV heads or a wider window than layer {source_layer} keeps")

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return tuple(sublayer.op for layer in self.layers for sublayer in layer)

    @cached_property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        return tuple(op for op in self.ops if isinstance(op, AttentionSpec))

    @cached_property
    def mlps(self) -> tuple[MlpSpec, ...]:
        """The dense MLPs, and then the experts and shared experts."""
        dense = (op for op in self.ops if isinstance(op, MlpSpec))
        return (*dense, *(mlp for moe in self.moes for mlp in (moe.expert, moe.shared) if mlp is not None))

    @cached_property
    def moes(self) -> tuple[MoeSpec, ...]:
        return tuple(op for op in self.ops if isinstance(op, MoeSpec))

    @cached_property
    def reads_encoder(self) -> bool:
        return any(isinstance(op.state, EncoderKV) for op in self.ops)

    @cached_property
    def is_recurrent(self) -> bool:
        return any(isinstance(op.state, Recurrent) for op in self.ops)

    @cached_property
    def max_heads(self) -> int:
        return max((op.heads for op in self.ops if isinstance(op, AttentionSpec | CrossAttentionSpec)), default=0)

    @cached_property
    def has_window(self) -> bool:
        return any(attention.window for attention in self.attentions)


@dataclass(frozen=True)
class LogitsSpec:
    """What a language model does to the result of its head: a factor, then a soft cap if that is above 0."""

    scale: float = 1.0
    soft_cap: float = 0.0


UNSCALED_LOGITS = LogitsSpec()


@dataclass(frozen=True)
class ModelSpec:
    """One stack, and what follows it. A model has one of these for each of its stacks."""

    stack: StackSpec
    head: Ref | None = None
    """The LM head."""
    logits: LogitsSpec = UNSCALED_LOGITS
