"""What a conversion starts from: the model's family, its weights, and the results to check ours against."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from ... import families
from ...cached import cached_property
from ...families.family import Family
from ...runtime.target import Target
from ...spec import StackSpec
from ...system.resident import MappedPages
from ...weights.entries import Entry
from ...weights.formats import WeightFormat
from ...weights.joined import pieces
from ...weights.precision import Precision
from ...weights.source import TensorSource
from . import layers
from .casting import native_dtype
from .check_inputs import Reference
from .handles import PackedPart
from .mtp_head import find_on_disk, read_mtp_head
from .source import read_model


class Origin:
    """Takes the family, weights and results from the model itself. `from_pretrained` has subclasses that take some of
    them from files."""

    only_fused = False
    """Whether the weights are packed for a fused model, and so cannot be used by the linear tier."""
    calibrates = True
    """Whether the weights can be calibrated, which means that they are not quantized yet."""
    weights_format: WeightFormat | None = None
    """The format that the model takes if no `dtype` is requested, in place of that of its floating dtype."""
    owns_weights = False
    """Whether we loaded the model, so that nobody has changed its weights and they may stay in their mapped files."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.dtype: torch.dtype = native_dtype(model)
        """The floating dtype that the model counts as having."""

    def family(self) -> Family:
        return families.describe(self.model.base_model)

    def weights(self, entries: Sequence[Entry]) -> TensorSource:
        return read_model(self.model, entries, self.read)

    def mtp_weights(self, stack: StackSpec, entries: list[Entry]) -> TensorSource | None:
        """Return the weights of the multi-token prediction head, if the model's checkpoint is on disk and has one."""
        return read_mtp_head(self.model, stack, entries, self.dtype, partial(find_on_disk, self.model.name_or_path))

    def tokenizer(self) -> Any:
        """Load the tokenizer of the model's checkpoint. If there is none, this raises or returns None."""
        name = self.model.name_or_path
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False) if name else None

    def tokenizer_if_any(self) -> Any:
        try:
            tokenizer = self.tokenizer()
        except Exception:  # Each kind of missing file fails in its own way.
            return None
        return tokenizer if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids) else None

    def recorded_references(self) -> list[Reference]:
        """Return the results that a packed folder has saved for the self-check: one for each stack of a fused model,
        or one for the linear tier. They save running the stock model."""
        return []

    def packed_parts(self) -> list[PackedPart]:
        """Return the weights of a packed folder, in whose model the parameters are only placeholders."""
        return []

    def inside(self, known: Iterable[str]) -> "dict[str, Origin]":
        """Return the inner models to try fusing, by path. `known` has the paths of those of a known family."""
        return {path: Origin(self.model.get_submodule(path)) for path in known}

    def linear_entries(self, precision: Precision, target: Target) -> dict[nn.Parameter, Entry]:
        return layers.packed_entries(self.model, precision, target)

    def existing_format(self, entry: Entry) -> WeightFormat | None:
        """Return the format that this matrix already has, or None if the model is not quantized yet."""
        return None

    def progress(self, entries: Sequence[Entry]) -> Iterable[Entry]:
        """Wrap the iteration over the matrices as they are packed, so that a subclass can show progress."""
        return entries

    def progress_bar(self, label: str, total: int) -> AbstractContextManager[Callable[[int], object]]:
        """Return a context that gives the function which advances the bar. Only a checkpoint that loads shows one."""
        return nullcontext(lambda amount: None)

    def read(self, values: torch.Tensor) -> torch.Tensor:
        """Return a piece of a weight, and count it as read. Every piece passes through here before it is used."""
        self._pages.reading(values.nbytes)
        return values

    def release_pages(self) -> None:
        """Unmap what has been read of a checkpoint. Call this after scattered reads, which map more than they use."""
        self._pages.release()

    @cached_property
    def _pages(self) -> MappedPages:
        return MappedPages(piece for weight in self.model.parameters() for piece in pieces(weight))
