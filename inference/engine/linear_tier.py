"""The state of a model on the linear tier, which keeps its stock forward but runs its matmuls on our kernels."""

from dataclasses import dataclass
from typing import Any, Self

from ..runtime.target import Target
from ..weights.entries import Entry
from ..weights.store import WeightStore


@dataclass(frozen=True)
class LinearTier:
    reason: str
    """Why the model is not fused."""
    entries: list[Entry]
    store: WeightStore
    target: Target
    fused: tuple[str, ...]
    """The paths of its submodels that are fused."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The weights never change, so copies of a model share them.
