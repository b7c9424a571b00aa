"""Ops whose state has a fixed size."""

from dataclasses import dataclass
from typing import ClassVar

from .state import Recurrent
from .weights import Ref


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
