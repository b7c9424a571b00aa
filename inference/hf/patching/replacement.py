"""Replaces a method on one module. It uses objects, since `deepcopy` would share a closure and `pickle` refuse it."""

import inspect
import warnings
import weakref
from typing import Any

import torch

from ...engine.runner import Runner
from ...runtime.tracing import refuse_tracing
from . import adapter_names
from .sharded_inputs import call_with_same_cache

_TAKE_ADAPTER_NAMES = ("forward", "generate", "generate_batch")


class InstanceMethod:
    """A method set on one instance. It has the original's signature, and does not keep its module's weights alive."""

    def __init__(self, module: Any, method: str) -> None:
        self.__name__ = method
        self._bind(module)

    def _bind(self, module: Any) -> None:
        # A strong reference would be a cycle, which holds the weights until the collector's rare full pass. So this
        # holds the module's attributes, and takes itself out of them when the module dies.
        attributes, method = vars(module), self.__name__
        self._class, self._attributes = type(module), attributes
        self._module = weakref.ref(module, lambda _: attributes.pop(method, None))
        self.__signature__ = inspect.signature(self.stock)

    @property
    def module(self) -> Any:
        module = self._module()
        if module is None:  # As in `load().generate(...)`, where only the method outlives the expression.
            module = object.__new__(self._class)
            module.__dict__ = self._attributes
        return module

    @property
    def stock(self) -> Any:
        module = self.module
        return getattr(type(module), self.__name__).__get__(module)

    def install(self) -> None:
        setattr(self.module, self.__name__, self)

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        bound = ("_class", "_attributes", "_module", "__signature__", "_sole_module")
        return self.module, {name: value for name, value in vars(self).items() if name not in bound}

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        module, attributes = state
        vars(self).update(attributes)
        self._bind(module)
        # Only this method may refer to the unpickled module, so keep it alive.
        if vars(module).get(self.__name__) is self:
            self._sole_module = module


class Replacement(InstanceMethod):
    """An instance method that runs a fused stack."""

    collective = False
    """Whether every rank of a sharded model makes the call."""

    def __init__(self, module: Any, runner: Runner, method: str = "forward") -> None:
        super().__init__(module, method)
        self.runner = runner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._guarded)(args, kwargs)
        return self._guarded(args, kwargs)

    def _guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_tracing("A model converted by init_inference")
        if "adapter_names" in kwargs and self.__name__ in _TAKE_ADAPTER_NAMES:
            with adapter_names.choosing(self.module, kwargs.pop("adapter_names"), args, kwargs):
                return self._guarded(args, kwargs)
        adapter_names.check_call(self._module(), args, kwargs)
        ranks = self.runner.ranks
        if not self.collective or ranks.size == 1:
            return self._call(*args, **kwargs)
        with ranks.call():
            return call_with_same_cache(ranks, self._call, args, kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _fall_back_to_stock(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        message = f"fused-inference cannot fuse {reason}; the slower stock forward runs, on the packed linear layers"
        warnings.warn(message, stacklevel=2)
        return self.stock(*args, **kwargs)
