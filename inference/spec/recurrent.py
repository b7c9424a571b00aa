"""Ops whose state has a fixed size."""

from dataclasses import dataclass
from typing import ClassVar

from .state import Recurrent
from .weights import NormSpec, Ref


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
class ScanShape:
    """The heads of a linear-attention recurrence, and the order of the channels that it reads."""

    delta_rule: bool
    """The gated delta rule, and otherwise Mamba-2. csrc/inference/params/scan.h has both formulas."""
    heads: int
    key_heads: int
    """Groups of heads share a query and a key."""
    key_size: int
    value_size: int

    def __post_init__(self) -> None:
        if min(self.heads, self.key_heads, self.key_size, self.value_size) < 1 or self.heads % self.key_heads:
            raise ValueError(f"Cannot split {self.heads} linear-attention heads into {self.key_heads} groups")

    @property
    def inner_width(self) -> int:
        return self.heads * self.value_size

    @property
    def convolved_parts(self) -> dict[str, int]:
        """The width of each part of the convolution's channels, in order."""
        key_width = self.key_heads * self.key_size
        parts = [("queries", key_width), ("keys", key_width), ("values", self.inner_width)]
        return dict(parts if self.delta_rule else parts[::-1])

    @property
    def gate_parts(self) -> dict[str, int]:
        """The width of each part that follows those channels in the input projection, in order."""
        return {"gates": self.inner_width, "time_steps": self.heads} | (
            {"betas": self.heads} if self.delta_rule else {}
        )

    @property
    def channels(self) -> int:
        return sum(self.convolved_parts.values())

    @property
    def projected_width(self) -> int:
        return self.channels + sum(self.gate_parts.values())


@dataclass(frozen=True)
class ScanSpec:
    """A Gated DeltaNet or Mamba-2 mixer: `out(gated_norm(scan(silu(conv(project(x))))))`."""

    name: ClassVar[str] = "scan"

    shape: ScanShape
    project: Ref
    """The rows of the shape's `convolved_parts`, and then those of its `gate_parts`."""
    filters: Ref
    """A Conv1d whose weight is `[channels, 1, taps]`."""
    taps: int
    log_decay_rates: Ref
    time_step_biases: Ref
    norm: NormSpec
    """The delta rule normalizes each head, all with one gain, and then gates it. Mamba-2 gates first, and normalizes
    each group of heads."""
    out: Ref
    skips: Ref | None = None

    @property
    def state(self) -> Recurrent:
        shape = self.shape
        matrices = shape.heads, shape.value_size, shape.key_size
        return Recurrent(((self.taps, shape.channels), matrices), transposed_in_cache=shape.delta_rule)
