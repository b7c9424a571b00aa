"""Lists the functions that our kernels replace, and tells whether they are still those of torch and transformers."""

import inspect
import re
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

from .call_graph import FunctionRef, called_by, is_function

_STOCK_PACKAGES = ("torch", "transformers", "kernels")  # The last is transformers' own source of hub kernels.
# A model's file may import these.
_NEVER_IN_A_FORWARD = re.compile(r"is_\w+_available$|add_hook_to_module$|safe_load_file$")
REGISTRIES = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)


def function_refs(cls: type) -> tuple[FunctionRef, ...]:
    """List where a call to a module of this class finds its code: the class's methods, the functions in the file of a
    transformers model, and the functions of torch and transformers that those call."""
    bases = [base for base in cls.__mro__ if base is not nn.Module and {"forward", "generate"} & vars(base).keys()]
    methods = {name for base in bases for name, value in vars(base).items() if inspect.isfunction(value)}
    names = {"forward", *(name for name in methods if not name.startswith("__"))} - {"extra_repr", "reset_parameters"}
    files = [sys.modules[base.__module__] for base in bases if base.__module__.startswith("transformers.models.")]
    functions = [(file, name) for file in files for name, value in vars(file).items() if is_function(value)]
    functions = [(file, name) for file, name in functions if not _NEVER_IN_A_FORWARD.match(name)]
    return (*((cls, name) for name in sorted(names)), *functions, *called_by(cls))


def active_mode() -> str | None:
    """Name a `TorchFunctionMode` that is not torch's own, if one is active. It may replace any torch function."""
    for index in range(torch._C._len_torch_function_stack()):
        cls = type(torch._C._get_function_stack_at(index))
        if cls.__module__.partition(".")[0] not in (*_STOCK_PACKAGES, "inference"):
            return f"the torch function mode {cls.__name__}"
    return None


def foreign_module(function: Callable[..., Any] | None) -> str | None:
    """Return the module that defines this function or a wrapper around it, or None if they are all stock code."""
    while function is not None:
        function = getattr(function, "__func__", function)
        if isinstance(function, partial) and not function.args and function.keywords.keys() <= {"implementation"}:
            function = function.func  # How transformers registers a hub kernel's attention.
        if isinstance(function, FunctionType):
            module_name = str(
                function.__globals__.get("__name__")
            )  # `functools.wraps` copies `__module__`, but not this.
            is_stock = module_name.partition(".")[0] in (*_STOCK_PACKAGES, *sys.stdlib_module_names)
        else:
            cls = function.__objclass__ if isinstance(function, MethodDescriptorType) else type(function)
            module_name = str(function.__module__ if inspect.isbuiltin(function) else cls.__module__)
            is_stock = module_name.partition(".")[0] in (*_STOCK_PACKAGES, "math")
        if not is_stock:
            return module_name
        function = getattr(function, "__wrapped__", None)
    return None


def label(function: Any) -> str:
    """Return a string that tells a function from its replacement in any process. A user's module, such as `__main__`,
    has no fixed name, so it is not named. A label that is passed in is returned unchanged."""
    if isinstance(function, str):
        return function
    module_name = "the user's" if foreign_module(function) else getattr(function, "__module__", None)
    return f"{module_name} {getattr(function, '__qualname__', type(function).__qualname__)}"


def foreign_function(config: Any) -> str | None:
    """Name the attention or experts function that the config selects, unless they and the mask are all stock code."""
    name = config._attn_implementation or "eager"
    attend, mask = (registry.get(name) for registry in REGISTRIES)
    if mask is None or foreign_module(attend) or foreign_module(mask):
        return f"the custom attention function {name!r}"
    if foreign_module(ALL_EXPERTS_FUNCTIONS.get(experts := config._experts_implementation)):
        return f"the custom experts function {experts!r}"
    return None
