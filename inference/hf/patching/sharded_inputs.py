"""Checks that the ranks of a sharded model were given the same tensors and the same cache.

The runner compares their token ids, positions and padding. Ranks that differed in the rest would sum unrelated rows.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import Cache

from ...distributed.ranks import Ranks

_WRITTEN_AT = "_fused_inference_written_at"


def check_tensors(ranks: Ranks, activations: dict[str, Any], masks: Iterable[Any]) -> None:
    """Compare a forward's floating inputs, by argument name, and its 4-D masks. Any of them may be None."""
    for name, values in activations.items():
        if values is not None:
            ranks.agree_within_rounding(name, values)
    for mask in masks:
        if isinstance(mask, torch.Tensor) and mask.dim() == 4:
            ranks.agree("attention_mask", mask.float().numpy(force=True).tobytes())


def call_with_same_cache(ranks: Ranks, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call, unless the ranks pass it caches that different calls wrote.

    Each rank holds other heads, so the contents cannot be compared. A cache instead records when it was written."""
    passed_caches = _caches((*args, *kwargs.values()))
    if passed_caches:
        ranks.agree("cache", *(getattr(cache, _WRITTEN_AT, 0) for cache in passed_caches))
    result = call(*args, **kwargs)
    outputs = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else ()
    for cache in passed_caches + _caches(outputs):
        setattr(cache, _WRITTEN_AT, ranks.sync_count)
    return result


def _caches(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, Cache)]
