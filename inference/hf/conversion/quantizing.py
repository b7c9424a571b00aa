"""What `keep_precision` and `calibrate` say about a model's matrices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...cached import cached_property
from ...config import Batches, Execution
from ...weights.entries import Entry
from ...weights.precision import BY_DTYPE, Precision
from ...weights.source import TensorSource
from .calibration import Calibration
from .source import module_at

if TYPE_CHECKING:
    from .origin import Origin


class Quantizing:
    """For one model, and the fused ones inside it."""

    def __init__(self, origin: "Origin", settings: Execution, precision: Precision) -> None:
        self._origin, self._settings, self._precision = origin, settings, precision
        modules = [module for pattern in settings.keep_precision for module in _matches(origin.model, pattern)]
        self._kept = {weight for module in modules for weight in module.parameters()}

    def marked(self, origin: "Origin", entries: Sequence[Entry]) -> list[Entry]:
        """Modules that are packed as one matrix, such as Q, K and V, are kept together."""

        def mark(entry: Entry) -> Entry:
            format = origin.own_format(entry)
            if not self._kept.isdisjoint(_weights(origin.model, entry)):
                if format is not None and format.quantized:
                    raise ValueError(f"keep_precision cannot restore {entry.name}: pack the original model again")
                format = format or BY_DTYPE[self._precision.dtype]
            return replace(entry, format=format)

        return [mark(entry) if entry.is_matrix and self._precision.weights.quantized else entry for entry in entries]

    def calibrated(self, origin: "Origin", entries: Sequence[Entry], weights: TensorSource) -> TensorSource:
        if not (self._settings.calibrates and origin.calibrates and entries):
            return weights
        return replace(weights, input_sizes=self._calibration.input_sizes(origin.model, entries))

    @cached_property
    def _calibration(self) -> Calibration:
        given = self._settings.calibrate
        return Calibration(self._origin, given if isinstance(given, Batches) else None)


def check_patterns(patterns: Iterable[str], models: Sequence[nn.Module]) -> None:
    for pattern in patterns:
        if not any(any(True for _ in _matches(model, pattern)) for model in models):
            names = [name for name, each in models[0].named_modules() if hasattr(each, "weight")]
            like = next((name for name in names if pattern.strip("*.") in name), names[len(names) // 2])
            raise ValueError(f"keep_precision has {pattern!r}, which matches no module. Names are whole, like {like!r}")


def _matches(model: nn.Module, pattern: str) -> Iterator[nn.Module]:
    return (module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, pattern))


def _weights(model: Any, entry: Entry) -> list[Tensor | None]:
    return [getattr(module_at(model, path), entry.ref.parameter, None) for path in entry.ref.paths]
