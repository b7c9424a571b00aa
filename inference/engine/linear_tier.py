"""What there is to know of a model that keeps its stock forward, and multiplies on our kernels."""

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
    """The paths of the models inside it that are."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The weights never change, so copies of a model share them.
