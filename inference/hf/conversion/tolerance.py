"""How the self-check measures an error, and how large an error it accepts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...config import DTYPE_NAMES
from ...weights.packed import PackedWeight
from ...weights.source import TensorSource
from ...weights.store import WeightStore
from .. import traits
from .check_inputs import Reference
from .fp32_model import Noise
from .handles import PackedPart

LIMITS = {"fp32": 0.0005, "fp16": 0.005, "bf16": 0.03, "int8": 0.05, "int4": 0.05, "groupwise": 0.05}
"""Relative errors that always pass, by the format of the weights or of the cache. A wrong result is near 1."""

# The relative error of rounding one activation, key or value; and that of rounding one weight.
_ACTIVATION_ROUNDING = {"fp32": 1e-6, "fp16": 3e-4, "bf16": 2e-3} | dict.fromkeys(["int8", "int4", "groupwise"], 0.012)
_WEIGHT_ROUNDING = _ACTIVATION_ROUNDING | {"int4": 0.1}
_NOISY_RUNS, _MARGIN = 3, 3.0
_CHECKED_ROWS, _MATRIX_LIMIT = 32, 0.25
_FEEDBACK_MATRIX_LIMIT = 0.5  # Error feedback moves the weights on purpose, and its correction alone may reach 0.25.


class SelfCheckError(RuntimeError):
    """The converted model and the stock model disagree. The model was left as it was."""


def require_close(
    part: PackedPart,
    errors: Mapping[str, float],
    reference: Reference,
    deviation: Callable[[Noise], float],
    module_dtypes: Collection[torch.dtype] = (),
) -> None:
    """Raise `SelfCheckError` for the first stage whose error rounding does not explain.

    Some models magnify any rounding. So before a model is refused, the stock one runs with as much noise as our
    rounding adds, and `deviation` returns how far that moved its results. We may be off by a few times as much.
    `module_dtypes` are those in which torch computes the parts that are not packed.
    """
    model, _, store, target = part
    weights, cache = store.precision.weights.name, DTYPE_NAMES[store.precision.internal_cache_dtype]
    formats = [weights, reference.format, *map(DTYPE_NAMES.get, module_dtypes)]
    if target.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        formats.append("fp16")  # TF32 has as many bits.
    # The reference has other weights than ours if each shard was rounded by itself, or a folder is converted.
    same_weights = store.ranks.size == 1 and reference.format in (None, weights)
    rounding = _ACTIVATION_ROUNDING if same_weights else _WEIGHT_ROUNDING
    limit = max(LIMITS[name] for name in (*formats, cache) if name)
    limit *= 1 if reference.format is None else 2  # Recorded results have rounding errors of their own.
    levels = max(rounding[name] for name in formats if name), _ACTIVATION_ROUNDING[cache]
    noise = Noise(*levels, torch.Generator().manual_seed(0))
    for run in range(_NOISY_RUNS + 1):
        failed = [stage for stage, error in errors.items() if not error <= limit]
        if store.ranks.all_min(int(not failed)):
            return
        if run < _NOISY_RUNS:
            limit = max(limit, _MARGIN * deviation(noise))
    cause = (
        f"{failed[0]} differs from {reference.author} by a relative error of {errors[failed[0]]:.3g}"
        if failed
        else "another rank's results differ"
    )
    raise refusal(model, store, f"{cause}, and the limit is {limit:.2g}", reference.advice)


def check_matrices(part: PackedPart, source: TensorSource, error_feedback: bool = False) -> None:
    """Compare some rows of each packed matrix with the original, which the check on dequantized weights cannot do."""
    model, entries, store, _ = part
    limit = _FEEDBACK_MATRIX_LIMIT if error_feedback else _MATRIX_LIMIT
    for entry in (entry for entry in entries if entry.is_matrix):
        packed, original = store.matrices[entry.name], source.matrices[entry.name]
        if isinstance(original, PackedWeight) and original.data is packed.data:
            continue
        first = 0 if entry.rows is None else entry.rows[0].start
        if entry.by_vocabulary:
            first = store.ranks.shard_range(original.shape[0]).start
        count = min(_CHECKED_ROWS, packed.shape[0] if entry.rows is None else len(entry.rows[0]))
        columns = slice(None) if entry.columns is None else slice(entry.columns.start, entry.columns.stop)
        expected = original[first : first + count][:, columns].to(packed.data.device)
        expected = (expected if packed.format.quantized else expected.to(packed.format.dtype)).float()
        scales = packed.parts.get("columns", 1)  # Calibration lets the columns of small inputs round coarsely.
        error = _relative_errors((packed[0:count] / scales).flatten(), (expected / scales).flatten()).item()
        if expected.isfinite().all() and not error <= (limit if packed.format.quantized else 0):
            raise refusal(model, store, f"{entry.name} differs from its own weights by a relative error of {error:.3g}")


def refusal(model: Any, store: WeightStore, cause: str, advice: str = Reference.advice) -> SelfCheckError:
    return SelfCheckError(
        f"{traits.label(model)} failed the self-check in {store.precision.weights.name}: "
        f"{cause}. The model is unchanged. {advice}; if DS_KI_FALLBACK=True passes, a kernel is at fault. "
        "self_check=False skips this check."
    )


def worst_row_error(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest of the rows' errors. A row's error is that of its median token: when two values are nearly
    equal, rounding may send a single token far off, while a real fault affects most tokens."""
    errors = [_relative_errors(*pair).median() for pair in zip(ours, expected, strict=True)]
    return torch.stack(errors).max().item()


def median_error(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the median error over the tokens of all rows, for models in which rounding sends some to another
    expert."""
    return torch.cat([_relative_errors(*pair) for pair in zip(ours, expected, strict=True)]).median().item()


def p90_error(noisy: Tensor, exact: Tensor) -> float:
    """Return the 90th percentile of the tokens' errors, or 0 if the results are not finite."""
    return _relative_errors(noisy, exact).quantile(0.9).nan_to_num(0, 0).item()


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the error of each vector along the last axis."""
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
