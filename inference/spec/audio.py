"""The parts of speech encoders: the convolutions that turn audio into embeddings, and those of a conformer."""

from dataclasses import dataclass
from typing import ClassVar

from ..config import Activation
from .weights import NormSpec, Ref


@dataclass(frozen=True)
class BatchNormSpec:
    """A batch norm in eval mode, which scales and shifts each channel by its running statistics."""

    path: str
    epsilon: float


@dataclass(frozen=True)
class ConvolutionSpec:
    """`activation(norm(convolve(x)))`, over time or over time and frequency. Both axes have the same geometry."""

    path: str
    inputs: int
    outputs: int
    taps: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    activation: Activation = "none"
    norm: NormSpec | None = None
    norms_over_time: bool = False
    """The norm takes each channel over the whole row, padding included, and not each frame over its channels."""

    def __post_init__(self) -> None:
        if self.norms_over_time and (self.inputs != 1 or self.padding):
            raise ValueError("Only an unpadded convolution of a waveform can have a norm over time")

    @property
    def is_depthwise(self) -> bool:
        """Whether each output reads one channel: its own, or the only one."""
        return self.groups == self.inputs and self.inputs in (1, self.outputs)

    def output_length(self, length: int) -> int:
        return max((length + 2 * self.padding - self.taps) // self.stride + 1, 0)


@dataclass(frozen=True)
class PositionalConvolution:
    """`x + activation(convolve(batch_norm(x)))`, with zeros for x at padding. It keeps the number of frames."""

    convolution: ConvolutionSpec
    weight_norm: bool = False
    """The weight is stored as a direction, and a magnitude for each tap."""
    batch_norm: BatchNormSpec | None = None


@dataclass(frozen=True)
class AudioFrontendSpec:
    """`out_norm(positions(scale * project(feature_norm(convolutions(audio)))))`."""

    convolutions: tuple[ConvolutionSpec, ...]
    project: Ref
    bins: int = 0
    """The width of a spectrogram, or 0 for a waveform."""
    masks_padding: bool = False
    """Each convolution's result is zero beyond the length of its row."""
    feature_norm: NormSpec | None = None
    scale: float = 1.0
    positions: PositionalConvolution | None = None
    out_norm: NormSpec | None = None

    def __post_init__(self) -> None:
        if self.bins and any(
            not conv.is_depthwise and (conv.taps, conv.stride) != (1, 1) for conv in self.convolutions
        ):
            raise ValueError("The convolutions of a spectrogram must be depthwise or pointwise")

    def lengths(self, length: int) -> list[int]:
        """Return the length of an axis before the first convolution, and after each."""
        lengths = [length]
        for convolution in self.convolutions:
            lengths.append(convolution.output_length(lengths[-1]))
        return lengths

    def min_length(self, frames: int = 1) -> int:
        """Return the shortest input that gives so many frames."""
        for convolution in reversed(self.convolutions):
            frames = max((frames - 1) * convolution.stride + convolution.taps - 2 * convolution.padding, 1)
        return frames

    @property
    def feature_size(self) -> int:
        return self.convolutions[-1].outputs * (self.lengths(self.bins)[-1] if self.bins else 1)


@dataclass(frozen=True)
class SinusoidalPositions:
    """Transformer-XL's relative positions, which have no bound. With p the projected sines and cosines of the distance,
    the product of a query and a key is `(q + content_bias) . k + (q + position_bias) . p`."""

    projection: Ref
    content_bias: Ref
    position_bias: Ref
    theta: float


@dataclass(frozen=True)
class ConformerConvSpec:
    """`out(activation(norm(filters(glu(project(x))))))`. The filters are depthwise, centred on each frame, and read
    zeros at padding. Only for an encoder, whose steps hold whole sequences."""

    name: ClassVar[str] = "conformer_conv"
    state: ClassVar[None] = None

    project: Ref
    """The values, then their gates."""
    filters: Ref
    norm: BatchNormSpec
    out: Ref
    channels: int
    taps: int
    activation: Activation

    def __post_init__(self) -> None:
        if self.taps % 2 == 0:
            raise ValueError(f"conv_kernel_size={self.taps} must be odd")
