"""The feed-forward network, dense or as a mixture of experts."""

from dataclasses import dataclass
from typing import ClassVar

from ..config import Activation
from .weights import NormSpec, Ref

MAX_EXPERT_GROUPS = 32
"""The CUDA router gives each group one lane of a warp."""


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
class ClampedSwiglu:
    """`(up + 1) * gate * sigmoid(alpha * gate)`, with the gate at most `limit`, and up within that of zero."""

    alpha: float
    limit: float

    def __post_init__(self) -> None:
        if not self.limit > 0:
            raise ValueError(f"swiglu_limit={self.limit} must be above 0")


@dataclass(frozen=True)
class SigmoidRouting:
    """Each expert's score is the sigmoid of its own logit, as in DeepSeek-V3."""

    selection_bias: Ref | None = None
    """A vector that is added to the scores to choose the experts, but not to weight them."""
    groups: int = 1
    """The experts form this many equal runs. A group's score is the sum of its two best biased scores."""
    active_groups: int = 1
    """A token's experts come from this many of its best groups."""
    epsilon: float = 0.0
    """Added to the sum that normalizes the weights."""


@dataclass(frozen=True)
class BranchNorms:
    """Separate norms around the branches of a mixture. The sublayer's `pre_norm` is then the shared expert's alone."""

    before_router: NormSpec
    before_experts: NormSpec
    after_experts: NormSpec
    after_shared: NormSpec
    router_scale: float = 1.0
    """Multiplies the result of `before_router`."""


@dataclass(frozen=True)
class LatentSpec:
    """The experts work on `size` channels, between two projections. The router and the shared expert do not."""

    project_in: Ref
    project_out: Ref
    size: int


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts: each token takes the `active` with the best scores, and sums their results by those."""

    name: ClassVar[str] = "moe"
    state: ClassVar[None] = None

    router: Ref
    """A row for each expert, then one for the shared expert's sigmoid gate if it has one."""
    expert: MlpSpec
    """The shape of one expert. Its two refs hold the matrices of all experts."""
    experts: int
    active: int
    normalize: bool = False
    """The weights of a token's experts sum to 1, before they are scaled."""
    shared: MlpSpec | None = None
    """An expert that every token takes."""
    gates_shared: bool = True
    """If false, the shared expert's result is added as it is."""
    sigmoid: SigmoidRouting | None = None
    """If None, the scores are the softmax of the router's logits."""
    scale: float = 1.0
    """Multiplies the weights of a token's experts."""
    expert_scales: Ref | None = None
    """A vector with a further factor for each expert's weight."""
    norms: BranchNorms | None = None
    latent: LatentSpec | None = None
    interleaved: bool = False
    """A checkpoint has each gate row of an expert right before the row that it multiplies."""
    biases: tuple[Ref, Ref] | None = None
    """The `[experts, rows]` biases of the experts' up and down matrices."""
    swiglu: ClampedSwiglu | None = None
    """Takes the place of gated experts' activation."""

    def __post_init__(self) -> None:
        eligible = self.experts
        if self.sigmoid is not None:
            groups, active_groups = self.sigmoid.groups, self.sigmoid.active_groups
            if not 0 < groups <= min(MAX_EXPERT_GROUPS, max(self.experts // 2, 1)) or self.experts % groups:
                raise ValueError(
                    f"n_group={groups} must be from 1 to {MAX_EXPERT_GROUPS}, "
                    f"and divide the {self.experts} experts into groups of two or more"
                )
            if not 0 < active_groups <= groups:
                raise ValueError(f"topk_group={active_groups} must be from 1 to the {groups} groups")
            eligible = self.experts // groups * active_groups
        if not 0 < self.active <= eligible:
            raise ValueError(f"num_experts_per_tok={self.active} must be from 1 to the {eligible} experts")
        if (self.norms or self.latent) and self.has_shared_gate:
            raise ValueError("A shared expert cannot have a gate in a mixture with branch norms or latent experts")
        if self.norms and (self.latent or not self.shared):
            raise ValueError("A mixture with branch norms must have a shared expert, and no latent projections")

    @property
    def has_shared_gate(self) -> bool:
        return self.shared is not None and self.gates_shared
