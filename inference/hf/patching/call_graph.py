"""Finds the functions of torch and transformers that a module's forward calls, by the names in its code."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, DynamicLayer
from transformers.integrations import moe, sdpa_attention

Place = tuple[Any, str]
"""A class or a Python module, and the name of a function in it."""

_FOLLOWED_MODULES = re.compile(
    r"torch\.nn\.(modules\.|functional$)"
    r"|transformers\.(models\.|activations$|integrations\.(sdpa_attention|moe)$|(masking|pytorch|modeling_rope)_utils$)"
)
_LIBRARIES = {"torch": torch, "F": F, "functional": F}
"""The modules of torch that hold arithmetic, by the names that code gives them."""
_NOT_ARITHMETIC = re.compile(
    r"_?(is|are|has|raise|get|set|handle|assert|check|verify)(_|$)|(empty|zeros|ones|full|rand|randn)(_like)?$"
    r"|(as_)?tensor$|arange$|compile$|vmap$|numel$"
)
"""Functions that libraries replace only to observe a model or to place its tensors."""
_TENSOR_METHODS = {"softmax": ("softmax",), "matmul": ("matmul", "__matmul__")}
"""The methods of `torch.Tensor` that are watched beside these functions. Others, such as `to`, are patched freely."""
_INDIRECT: dict[str, tuple[Place, ...]] = {
    "ALL_ATTENTION_FUNCTIONS": ((sdpa_attention, "sdpa_attention_forward"),),
    "DynamicCache": ((DynamicCache, "update"), (DynamicLayer, "update")),
    "_experts_implementation": ((moe, "grouped_mm_experts_forward"), (moe, "batched_mm_experts_forward")),
}
"""What code that uses one of these names calls through a registry or an object."""


def called_by(module_class: type) -> list[Place]:
    """List the shared functions that the class's forward reaches, in a fixed order.

    A name counts wherever the code uses it, so the list may have functions that are never called."""
    found: dict[Place, None] = {}
    pending, visited = [getattr(module_class, "forward", None)], set()
    while pending:
        function = pending.pop()
        if id(function) in visited or function is None:
            continue
        visited.add(id(function))
        pending.append(getattr(function, "__wrapped__", None))
        if not inspect.isfunction(function) or not _FOLLOWED_MODULES.match(home := function.__globals__["__name__"]):
            continue
        names = _names(function.__code__)
        owners = [sys.modules[home], *(library for alias, library in _LIBRARIES.items() if alias in names)]
        for name in names:
            if not hasattr(nn.Module, name) and inspect.isfunction(method := getattr(module_class, name, None)):
                pending.append(method)
            for place in _places_of(name, owners):
                found[place] = None
                pending.append(getattr(*place))
    return list(found)


@cache
def _names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names that the code uses, in its nested functions too."""
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return tuple(name for name in (*code.co_names, *nested) if not _NOT_ARITHMETIC.match(name))


def _places_of(name: str, owners: list[Any]) -> Iterator[Place]:
    """Yield the places where code that uses the Python modules `owners` may find a function of this name."""
    for owner in owners:
        if is_function(vars(owner).get(name)):
            yield owner, name
    yield from ((torch.Tensor, method) for method in _TENSOR_METHODS.get(name, ()))
    yield from (place for place in _INDIRECT.get(name, ()) if hasattr(*place))


def is_function(value: Any) -> bool:
    """Tell whether a value acts as a function. transformers wraps some in an object."""
    return callable(value) and not isinstance(value, type) and not type(value).__module__.startswith("typing")
