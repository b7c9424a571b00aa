"""A method replaced on one module. It is an object, since `deepcopy` would share a closure."""

import copy
import inspect
import warnings
import weakref
from typing import Any, Self

import torch

from ...engine.linear_tier import NO_PICKLE
from ...engine.runner import Runner
from ...runtime.tracing import refuse_tracing


class InstanceMethod:
    """Shows the original's signature to those who inspect it, and does not keep its module's weights alive."""

    def __init__(self, module: Any, method: str) -> None:
        self.__name__ = method
        self._bind(module)
        self.__signature__ = inspect.signature(self.stock)

    def _bind(self, module: Any) -> None:
        # A strong reference would be a cycle, which holds the weights until the collector's rare full pass. So this
        # holds the module's attributes, and takes itself out of them when the module dies.
        attributes, method = vars(module), self.__name__
        self._class, self._attributes = type(module), attributes
        self._module = weakref.ref(module, lambda _: attributes.pop(method, None))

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

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        for name, value in vars(self).items():
            if name not in ("_module", "_attributes"):
                setattr(twin, name, value if name == "__signature__" else copy.deepcopy(value, memo))
        twin._bind(copy.deepcopy(self.module, memo))
        return twin

    def __reduce__(self) -> Any:
        raise TypeError(NO_PICKLE)


class Replacement(InstanceMethod):
    """One that runs a fused stack."""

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
        if not self.collective:
            return self._call(*args, **kwargs)
        with self.runner.ranks.call():
            return self._call(*args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _stock_instead(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        message = f"fused-inference cannot fuse {reason}; the slower stock forward runs, on the packed linear layers"
        warnings.warn(message, stacklevel=2)
        return self.stock(*args, **kwargs)
