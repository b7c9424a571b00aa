"""`Entry`: one weight of a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ...spec import (
    NormSpec,
    Ref,
)
from ..formats import WeightFormat

EMBEDDING, HEAD = "embedding", "head"


@dataclass(frozen=True)
class Entry:
    name: str
    label: str
    """The name that error messages use."""
    kind: Literal["linear", "experts", "router", "embedding", "table", "norm", "filters", "vector", "mapped"]
    """Norms, a convolution's filters, and tables such as that of positions are small and stay in fp32. So does a
    router: when two experts score nearly the same, rounding can change which one wins. A "vector" is any other
    small parameter or buffer. It is not even rounded to the model's dtype, since checkpoints keep some in fp32.
    A "mapped" table is huge, and a token reads one row of it, so the store shares its memory with the source."""
    ref: Ref
    shape: tuple[int | None, ...]
    """The shape of the unsharded weight. None stands for any size."""
    norm: NormSpec | None = None
    gated: bool = False
    mean_centered: bool = False
    """The rows stand for tokens and have much in common, so quantization subtracts their mean."""
    format: WeightFormat | None = None
    """Overrides the format that the model's precision gives."""
    overflows_fp16: bool = False
    rows: tuple[range, ...] | None = None
    """This rank's rows, if the matrix is split by its outputs."""
    columns: range | None = None
    """This rank's columns, if the matrix is split by its inputs. The first rank alone then has the bias."""
    by_vocabulary: bool = False
    """The matrix is split by its outputs, whose count only the weight itself can tell."""

    @property
    def is_matrix(self) -> bool:
        return self.kind not in ("table", "norm", "filters", "vector", "mapped")

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None and not self.by_vocabulary


def norm_entries(name: str, norm: NormSpec | None, width: int) -> Iterator[Entry]:
    if norm is not None:
        yield Entry(name, "norm", "norm", norm.ref, (width,), norm=norm)


def head_rows(size: int, *runs: tuple[int, range]) -> tuple[range, ...]:
    """Each run has the count of heads before its part of a matrix, and this rank's heads within that part."""
    return tuple(range((base + heads.start) * size, (base + heads.stop) * size) for base, heads in runs)
