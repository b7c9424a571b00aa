"""One small file for each model family."""

from collections.abc import Callable
from typing import Any

from . import bert, gpt2, llama
from .family import ModelMap, UnsupportedModel

FAMILIES: dict[str, Callable[[Any], ModelMap]] = {
    "bert": bert.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
}


def describe(base_model: Any) -> ModelMap:
    family = base_model.config.model_type
    if family not in FAMILIES:
        raise UnsupportedModel(f"The {family!r} family is not supported; these are: {', '.join(sorted(FAMILIES))}")
    return FAMILIES[family](base_model)
