"""Chooses the format of each of a model's matrices, from `keep_precision`, calibration and measured errors."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from ...cached import cached_property
from ...config import Batches, Execution
from ...distributed.ranks import Ranks
from ...runtime.target import Target
from ...system import resident
from ...weights.entries import Entry
from ...weights.precision import BY_DTYPE, Precision
from ...weights.quantized import INT4, INT8
from ...weights.source import TensorSource
from ...weights.store import format_of, matrix_owners
from .. import traits
from . import sensitivity
from .calibration import Calibration
from .source import module_at

if TYPE_CHECKING:
    from .origin import Origin


class _Measurements(NamedTuple):
    """The results of running the stock model, keyed by its parameters."""

    input_sizes: dict[Tensor, Tensor]
    int4_errors: dict[Tensor, float]


class FormatSelector:
    """Chooses formats for one model and the fused models inside it, so that the stock model is measured only once."""

    def __init__(self, origin: "Origin", settings: Execution, precision: Precision, target: Target) -> None:
        self._origin, self._settings, self._precision, self._target = origin, settings, precision, target
        if settings.calibrate == "thorough":
            _check_thorough(origin, settings, precision)
        if settings.calibrate is True and precision.weights.quantized and traits.is_plain_module(origin.model):
            raise ValueError(
                f"calibrate=True needs inputs, and we can make up none for {type(origin.model).__name__}: pass a few "
                "batches as calibrate=[...], or leave calibrate out"
            )
        modules = [module for pattern in settings.keep_precision for module in _matches(origin.model, pattern)]
        self._kept = {weight for module in modules for weight in module.parameters()}

    def apply_keep_precision(self, origin: "Origin", entries: Sequence[Entry]) -> list[Entry]:
        """Apply `keep_precision`. Modules that are packed as one matrix, such as Q, K and V, are kept together."""

        def mark(entry: Entry) -> Entry:
            format = origin.existing_format(entry)
            if not self._kept.isdisjoint(weights_of(origin.model, entry)):
                if format is not None and format.quantized:
                    raise ValueError(
                        f"keep_precision cannot restore {entry.name}, which is already quantized: leave it out, or "
                        "quantize the original model"
                    )
                format = format or BY_DTYPE[self._precision.dtype]
            return replace(entry, format=format or entry.format)

        return [mark(entry) if entry.is_matrix and self._precision.weights.quantized else entry for entry in entries]

    def apply_measurements(
        self, origin: "Origin", entries: Sequence[Entry], weights: TensorSource, ranks: Ranks, writes_text: bool = False
    ) -> tuple[list[Entry], TensorSource]:
        """Return the entries with the sensitive ones in int8, and the weights with their calibration. `writes_text`
        says that they are those of a fused decoder, which can write the text for thorough calibration."""
        if self._settings.calibrate == "thorough" and not writes_text:
            raise ValueError(
                "calibrate='thorough' needs a fused, decoder-only model that generates text, and "
                f"{type(self._origin.model).__name__} does not run as one: leave calibrate out, or pass batches"
            )
        if not (self._precision.weights.quantized and origin.calibrates and entries):
            return list(entries), weights
        # The stock model reads every weight, so the other ranks leave it to the first.
        sensitive, input_sizes = ranks.compute_on_rank0(lambda: self._by_entry(origin.model, entries, weights))
        entries = [replace(entry, format=INT8) if entry.name in sensitive else entry for entry in entries]
        return entries, replace(weights, input_sizes=input_sizes)

    def _by_entry(
        self, model: Any, entries: Sequence[Entry], source: TensorSource
    ) -> tuple[set[str], dict[str, Tensor]]:
        input_sizes, int4_errors = self._measurements
        resident.trim_heap()  # Free the stock model's working memory before the packed weights are allocated.
        weights = {entry.name: weights_of(model, entry) for entry in entries if entry.is_matrix}
        # Layers may share a matrix, as ALBERT's do. Its error is then counted once, under its first name.
        in_int4 = [entry for entry in entries if entry.is_matrix and format_of(entry, self._precision) is INT4]
        owners = matrix_owners(in_int4, source)
        errors = {name: sum(int4_errors.get(weight, 0) for weight in weights[name]) for name in owners.values()}
        kept = sensitivity.choose(errors, {name: math.prod(source.matrices[name].shape) for name in errors})
        sizes = {name: input_sizes[first] for name, (first, *_) in weights.items() if first in input_sizes}
        return {name for name, owner in owners.items() if owner in kept}, sizes

    @cached_property
    def _measurements(self) -> _Measurements:
        model, calibrate, calibrates = self._origin.model, self._settings.calibrate, self._settings.calibrates
        measures_errors = self._precision.weights is INT4 and (calibrates or sensitivity.applies_to(model))
        batches = calibrate if isinstance(calibrate, Batches) else None
        if not (calibrates or measures_errors) or (batches is None and traits.is_plain_module(model)):
            return _Measurements({}, {})
        calibration = Calibration(self._origin, batches)
        if calibrates and not calibration.reached_base_model:
            warnings.warn(
                f"{type(model).__name__} takes none of the inputs that we can make up, so some or all of it is "
                "quantized without calibration, and less accurately. Pass a few batches of its inputs as calibrate, "
                "or calibrate=False.",
                stacklevel=2,
            )
        input_sizes = calibration.input_sizes() if calibrates else {}
        errors = sensitivity.measure(calibration, input_sizes, self._target) if measures_errors else {}
        return _Measurements(input_sizes, errors)


def _check_thorough(origin: "Origin", settings: Execution, precision: Precision) -> None:
    if not origin.calibrates:
        raise ValueError("calibrate='thorough' needs the original weights, and these are already quantized")
    if not precision.weights.quantized:
        raise ValueError(f"calibrate='thorough' needs dtype='int4' or 'int8', not {precision.weights.name}")
    if settings.mp_size > 1:
        raise ValueError(
            "calibrate='thorough' needs mp_size=1, because each rank would round its shard again without feedback"
        )


def check_patterns(patterns: Iterable[str], models: Sequence[nn.Module]) -> None:
    for pattern in patterns:
        if not any(any(True for _ in _matches(model, pattern)) for model in models):
            names = [name for name, module in models[0].named_modules() if hasattr(module, "weight")] or [""]
            example = next((name for name in names if pattern.strip("*.") in name), names[len(names) // 2])
            raise ValueError(
                f"keep_precision has {pattern!r}, which matches no module. Names are whole, like {example!r}"
            )


def _matches(model: nn.Module, pattern: str) -> Iterator[nn.Module]:
    return (module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, pattern))


def weights_of(model: Any, entry: Entry) -> list[Tensor]:
    return [getattr(module_at(model, path), entry.ref.parameter) for path in entry.ref.paths]
