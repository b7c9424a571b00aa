"""The feed-forward network, dense or as a mixture of experts."""

from dataclasses import dataclass
from typing import ClassVar

from ..config import Activation
from .weights import Ref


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
