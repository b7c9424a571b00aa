"""What a model computes, layer by layer, and where a checkpoint keeps each weight.

A spec is frozen, and holds only numbers and names. A family writes one; `weights` packs by it and `layers` runs it.
"""

from .attention import (
    AttentionSpec,
    CrossAttentionSpec,
    DisentangledPositions,
    Frequencies,
    QkNorm,
    RelativeBias,
    RopeSpec,
)
from .audio import (
    AudioFrontendSpec,
    BatchNormSpec,
    ConformerConvSpec,
    ConvolutionSpec,
    PositionalConvolution,
    SinusoidalPositions,
)
from .latent_attention import LatentAttentionSpec
from .layer_inputs import LayerInputMlpSpec, LayerInputsSpec
from .mlp import MlpSpec, MoeSpec
from .recurrent import ScanShape, ScanSpec, ShortConvSpec
from .stack import UNSCALED_LOGITS, EmbeddingSpec, Layer, LogitsSpec, ModelSpec, Op, StackSpec, Sublayer
from .state import EncoderKV, PagedKV, Recurrent, SharedKV, State
from .weights import NormSpec, Ref

__all__ = [
    "UNSCALED_LOGITS",
    "AttentionSpec",
    "AudioFrontendSpec",
    "BatchNormSpec",
    "ConformerConvSpec",
    "ConvolutionSpec",
    "CrossAttentionSpec",
    "DisentangledPositions",
    "EmbeddingSpec",
    "EncoderKV",
    "Frequencies",
    "LatentAttentionSpec",
    "Layer",
    "LayerInputMlpSpec",
    "LayerInputsSpec",
    "LogitsSpec",
    "MlpSpec",
    "ModelSpec",
    "MoeSpec",
    "NormSpec",
    "Op",
    "PagedKV",
    "PositionalConvolution",
    "QkNorm",
    "Recurrent",
    "Ref",
    "RelativeBias",
    "RopeSpec",
    "ScanShape",
    "ScanSpec",
    "SharedKV",
    "ShortConvSpec",
    "SinusoidalPositions",
    "StackSpec",
    "State",
    "Sublayer",
]
