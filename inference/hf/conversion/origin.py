"""What a conversion starts from: the model's family, its weights, and the results to check ours against."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ... import families
from ...cached import cached_property
from ...families.family import Family
from ...runtime.resident import MappedPages
from ...weights.entries import Entry
from ...weights.formats import WeightFormat
from ...weights.joined import pieces
from ...weights.source import TensorSource
from . import layers, self_check
from .source import read_model


class Origin:
    """All of them come from the model itself. `from_pretrained` has origins that take some from elsewhere."""

    only_fused = False
    """Its weights serve no other tier."""
    calibrates = True
    """Its model has weights to run on."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.dtype: torch.dtype = model.dtype
        """The floating dtype that the model counts as having."""

    def family(self) -> Family:
        return families.describe(self.model.base_model)

    def weights(self, entries: Sequence[Entry]) -> TensorSource:
        return read_model(self.model, entries, self.read)

    def references(self, family: Family, weights: TensorSource, generates: bool) -> list[self_check.Reference]:
        """One for each of its stacks."""
        return self_check.stock_references(self.model, family, weights, generates, self.read)

    def inside(self, known: Iterable[str]) -> "dict[str, Origin]":
        """By path, the models in this one to try fusing. `known` are the paths of those of a known family."""
        return {path: Origin(self.model.get_submodule(path)) for path in known}

    def linear_entries(self, least: float) -> dict[nn.Parameter, Entry]:
        return layers.linear_entries(self.model, least)

    def own_format(self, entry: Entry) -> WeightFormat | None:
        """The one that this matrix has, if the model is already quantized."""
        return None

    def linear_reference(self) -> self_check.Reference | None:
        """For the linear tier's check, if the stock model cannot be run."""
        return None

    def progress(self, entries: Sequence[Entry]) -> Iterable[Entry]:
        """The matrices, as they are packed."""
        return entries

    def read(self, values: torch.Tensor) -> torch.Tensor:
        """Every piece of a weight passes here before it is used."""
        self.reading(values.nbytes)
        return values

    def reading(self, nbytes: int) -> None:
        self._pages.reading(nbytes)

    @cached_property
    def _pages(self) -> MappedPages:
        return MappedPages(piece for each in self.model.parameters() for piece in pieces(each))
