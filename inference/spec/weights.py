"""Where a checkpoint keeps a weight, and the norms."""

from dataclasses import dataclass
from typing import Literal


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
    convolution: bool = False
    """The weight is `[outputs, channels, *taps]`. Our rows have all channels of the first tap, then of the second."""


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
