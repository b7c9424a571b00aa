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

FunctionRef = tuple[Any, str]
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
_INDIRECT: dict[str, tuple[FunctionRef, ...]] = {
    "ALL_ATTENTION_FUNCTIONS": ((sdpa_attention, "sdpa_attention_forward"),),
    "DynamicCache": ((DynamicCache, "update"), (DynamicLayer, "update")),
    "_experts_implementation": ((moe, "grouped_mm_experts_forward"), (moe, "batched_mm_experts_forward")),
}
"""The functions that code calls through a registry or an object when it uses one of these names."""


def called_by(module_class: type) -> list[FunctionRef]:
    """List the shared functions that the class's forward reaches, in a fixed order.

    A name counts wherever the code uses it, so the list may have functions that are never called."""
    found: dict[FunctionRef, None] = {}
    pending, visited = [getattr(module_class, "forward", None)], set()
    while pending:
        function = pending.pop()
        if id(function) in visited or function is None:
            continue
        visited.add(id(function))
        pending.append(getattr(function, "__wrapped__", None))
        if not inspect.isfunction(function) or not _FOLLOWED_MODULES.match(
            module_name := function.__globals__["__name__"]
        ):
            continue
        names = _names(function.__code__)
        owners = [sys.modules[module_name], *(library for alias, library in _LIBRARIES.items() if alias in names)]
        for name in names:
            if not hasattr(nn.Module, name) and inspect.isfunction(method := getattr(module_class, name, None)):
                pending.append(method)
            for ref in _refs_of(name, owners):
                found[ref] = None
                pending.append(getattr(*ref))
    return list(found)


@cache
def _names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names that the code uses, in its nested functions too."""
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return tuple(name for name in (*code.co_names, *nested) if not _NOT_ARITHMETIC.match(name))


def _refs_of(name: str, owners: list[Any]) -> Iterator[FunctionRef]:
    """Yield the functions that this name may refer to, in code that uses the Python modules `owners`."""
    for owner in owners:
        if is_function(vars(owner).get(name)):
            yield owner, name
    yield from ((torch.Tensor, method) for method in _TENSOR_METHODS.get(name, ()))
    yield from (ref for ref in _INDIRECT.get(name, ()) if hasattr(*ref))


def is_function(value: Any) -> bool:
    """Tell whether a value acts as a function. transformers wraps some in an object."""
    return callable(value) and not isinstance(value, type) and not type(value).__module__.startswith("typing")
