"""Multi-head latent attention (MLA), as in DeepSeek-V2."""

from dataclasses import dataclass
from typing import ClassVar

from .attention import AttentionSpec
from .state import PagedKV
from .weights import NormSpec, Ref


@dataclass(frozen=True)
class LowRankQueries:
    """A projection to `size` channels and an RMSNorm, which come before the projection to the query heads."""

    project: Ref
    norm: NormSpec
    size: int


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Attention in which each head's key and value are projections of one latent for each token, and all heads share
    the rotated channels of the key.

    Those projections are absorbed: each is applied to the head's query and result instead. What remains is multi-query
    attention, which the inherited fields describe. Its one KV head has the latent and the rotated channels, and is
    both the key and the value. `qkv` projects to only that head, the latent first.
    """

    name: ClassVar[str] = "latent_attention"

    latent_size: int
    latent_norm: NormSpec
    expand: Ref
    """From the latent to each head's unrotated key channels and then its value."""
    queries: Ref
    """Each head's unrotated channels, and then its rotated ones."""
    low_rank: LowRankQueries | None
    unrotated_size: int
    value_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.latent_size, self.rotary_size, self.unrotated_size, self.value_size) < 1:
            raise ValueError("Latent attention needs a latent, a value, and both rotated and unrotated key channels")
        sizes = self.heads, 1, self.head_size
        plain = AttentionSpec(self.qkv, self.out, *sizes, self.scale, rope=self.rope, values_from_keys=True)
        for field, value in vars(plain).items():
            if getattr(self, field) != value:
                raise ValueError(f"Latent attention needs {field}={value!r}")

    @property
    def rotary_size(self) -> int:
        return self.head_size - self.latent_size

    @property
    def state(self) -> PagedKV:
        return PagedKV(1, self.head_size, latent_size=self.latent_size)
