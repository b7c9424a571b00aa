"""The functions that our kernels stand for, and whether they are still those that torch and transformers wrote."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .call_graph import Place, called_by, is_function

_AUTHORS = ("torch", "transformers", "kernels")  # The last is transformers' own source of hub kernels.
REGISTRIES = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)


def places(kind: type) -> tuple[Place, ...]:
    """List where a call to a module of this class finds its code: the class's methods, the functions in the file of a
    transformers model, and the functions of torch and transformers that those call."""
    authors = [base for base in kind.__mro__ if base is not nn.Module and {"forward", "generate"} & vars(base).keys()]
    methods = {name for base in authors for name, value in vars(base).items() if inspect.isfunction(value)}
    names = {"forward", *(name for name in methods if not name.startswith("__"))} - {"extra_repr", "reset_parameters"}
    files = [sys.modules[base.__module__] for base in authors if base.__module__.startswith("transformers.models.")]
    functions = [(file, name) for file in files for name, value in vars(file).items() if is_function(value)]
    return (*((kind, name) for name in sorted(names)), *functions, *called_by(kind))


def active_mode() -> str | None:
    """Name a `TorchFunctionMode` that is not torch's own, if one is active. It may replace any torch function."""
    for index in range(torch._C._len_torch_function_stack()):
        kind = type(torch._C._get_function_stack_at(index))
        if kind.__module__.partition(".")[0] not in (*_AUTHORS, "inference"):
            return f"the torch function mode {kind.__name__}"
    return None


def foreign_author(function: Callable[..., Any] | None) -> str | None:
    """The module that wrote this function or a wrapper around it, unless all are stock."""
    while function is not None:
        function = getattr(function, "__func__", function)
        if isinstance(function, partial) and not function.args and function.keywords.keys() <= {"implementation"}:
            function = function.func  # How transformers registers a hub kernel's attention.
        if isinstance(function, FunctionType):
            home = str(function.__globals__.get("__name__"))  # `functools.wraps` copies `__module__`, but not this.
            stock = home.partition(".")[0] in (*_AUTHORS, *sys.stdlib_module_names)
        else:
            kind = function.__objclass__ if isinstance(function, MethodDescriptorType) else type(function)
            home = str(function.__module__ if inspect.isbuiltin(function) else kind.__module__)
            stock = home.partition(".")[0] in (*_AUTHORS, "math")
        if not stock:
            return home
        function = getattr(function, "__wrapped__", None)
    return None


def label(function: Any) -> str:
    """What tells it from a replacement in any process. A user's module, such as `__main__`, has no fixed name.
    A label is its own."""
    if isinstance(function, str):
        return function
    home = "the user's" if foreign_author(function) else getattr(function, "__module__", None)
    return f"{home} {getattr(function, '__qualname__', type(function).__qualname__)}"


def foreign_function(config: Any) -> str | None:
    """Names the attention or the experts that the config selects, unless they and the mask are transformers' own."""
    name = config._attn_implementation or "eager"
    attend, mask = (registry.get(name) for registry in REGISTRIES)
    if mask is None or foreign_author(attend) or foreign_author(mask):
        return f"the custom attention function {name!r}"
    if foreign_author(ALL_EXPERTS_FUNCTIONS.get(experts := config._experts_implementation)):
        return f"the custom experts function {experts!r}"
    return None
