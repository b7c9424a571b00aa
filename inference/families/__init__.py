"""One small file for each model family. Any module here that defines `MODEL_TYPES` and `describe` is a family."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any

from . import multimodal
from .family import Family, UnsupportedModel


def _discover() -> dict[str, Callable[[Any], Family]]:
    modules = [import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]
    return {name: module.describe for module in modules for name in getattr(module, "MODEL_TYPES", ())}


FAMILIES = _discover()


def no_fused_path(model_type: str) -> str:
    return f"The {model_type!r} family has no fused path"


def check_known(config: Any) -> None:
    if config.model_type not in FAMILIES and not multimodal.is_multimodal(config):
        raise UnsupportedModel(no_fused_path(config.model_type))


def describe(base_model: Any) -> Family:
    check_known(base_model.config)
    name = base_model.config.model_type
    try:
        family = FAMILIES.get(name, multimodal.describe)(base_model)
    except (AttributeError, LookupError, TypeError) as error:  # Remote code may reuse a family's name.
        raise UnsupportedModel(f"{type(base_model).__name__} is not a stock {name!r} model ({error})") from error
    except ValueError as error:
        raise UnsupportedModel(str(error)) from error
    if not family.follows(is_causal := getattr(base_model.config, "is_causal", None)):
        raise UnsupportedModel(f"is_causal={is_causal} is not supported for {name}")
    return family
