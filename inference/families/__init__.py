"""One small file for each model family. Any file here that has `MODEL_TYPES` and `describe` is one."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .family import Family, UnsupportedModel


def _discover() -> dict[str, Callable[[Any], Family]]:
    modules = [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {name: module.describe for module in modules for name in getattr(module, "MODEL_TYPES", ())}


FAMILIES = _discover()


def check_supported(model_type: str) -> None:
    if model_type not in FAMILIES:
        raise UnsupportedModel(f"The {model_type!r} family is not supported; these are: {', '.join(sorted(FAMILIES))}")


def describe(base_model: Any) -> Family:
    check_supported(base_model.config.model_type)
    return FAMILIES[base_model.config.model_type](base_model)
