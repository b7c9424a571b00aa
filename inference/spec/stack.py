"""Sublayers, and the stacks and models that are made of them."""

from dataclasses import dataclass

from ..cached import cached_property
from .attention import AttentionSpec, CrossAttentionSpec, RopeSpec
from .audio import AudioFrontendSpec, ConformerConvSpec
from .layer_inputs import LayerInputMlpSpec, LayerInputsSpec
from .mlp import MlpSpec, MoeSpec
from .recurrent import ScanSpec, ShortConvSpec
from .state import EncoderKV, PagedKV, Recurrent
from .weights import NormSpec, Ref

Op = (
    AttentionSpec
    | CrossAttentionSpec
    | ShortConvSpec
    | ConformerConvSpec
    | ScanSpec
    | MlpSpec
    | MoeSpec
    | LayerInputMlpSpec
)


@dataclass(frozen=True)
class Sublayer:
    """`x = post_norm(output_scale * (x + scale * out_norm(op(pre_norm(x)))))`."""

    op: Op
    pre_norm: NormSpec | None = None
    post_norm: NormSpec | None = None
    reads_block_input: bool = False
    """A parallel residual: the op reads what its layer was given, not the sublayer before it."""
    out_norm: NormSpec | None = None
    scale: float = 1.0
    norms_residual: bool = False
    """What is added is `pre_norm(x)`, not `x`."""
    output_scale: Ref | None = None
    """A learned scalar."""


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
    zeroes_padding: bool = False
    """The result is zero at padding."""
    frontend: AudioFrontendSpec | None = None
    """What makes the embeddings of a speech encoder, in place of all the above."""


@dataclass(frozen=True)
class StackSpec:
    hidden_size: int
    embedding: EmbeddingSpec
    layers: tuple[Layer, ...]
    causal: bool = True
    ropes: tuple[RopeSpec, ...] = ()
    final_norm: NormSpec | None = None
    project_out: Ref | None = None
    """The projection of the result, as a rule back to the width of the token embeddings."""
    layer_inputs: LayerInputsSpec | None = None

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
        """The dense MLPs, those that read a layer's input, and then the experts and shared experts."""
        dense = [op for op in self.ops if isinstance(op, MlpSpec)]
        dense += [op.mlp for op in self.ops if isinstance(op, LayerInputMlpSpec)]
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
    def shares_kv(self) -> bool:
        return any(attention.kv_source is not None for attention in self.attentions)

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
