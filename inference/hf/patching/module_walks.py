"""sentence-transformers walks every module twice at each call: to check that all tensors are on one device, and to
leave training mode. That takes longer than a small model's forward, so a walk is repeated only after a change."""

import gc
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn

from .parameter import PackedParameter
from .replacement import InstanceMethod
from .watch import equal

_is_training, _device_of = itemgetter("training"), attrgetter("device")


def install(holder: nn.Module) -> None:
    for replacement, method in (_Eval, "eval"), (_ResolveDevice, "_resolve_inference_device"):
        if hasattr(type(holder), method) and method not in vars(holder):
            replacement(holder, method).install()


class _Tree:
    """A snapshot of some tables, such as `_modules`, of every module under a root."""

    def __init__(self, root: nn.Module, tables: Sequence[str]) -> None:
        self.attributes = [vars(module) for module in root.modules()]
        self._tables = [attributes[name] for attributes in self.attributes for name in tables]
        self._values = gc.get_referents(*self._tables)

    def is_unchanged(self) -> bool:
        return equal(gc.get_referents(*self._tables), self._values)


class _Walk(InstanceMethod):
    _last: Any = None
    """What the last walk saw. A copy of the model starts without it."""

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        module, attributes = super().__getstate__()
        return module, attributes | {"_last": None}


class _Eval(_Walk):
    def __call__(self) -> Any:
        if (tree := self._last) is None or any(map(_is_training, tree.attributes)) or not tree.is_unchanged():
            self._last = _Tree(self.module, ["_modules"])
            return self.stock()
        return self.module


class _ResolveDevice(_Walk):
    def __call__(self, device: Any) -> torch.device:
        if device is not None:
            return self.stock(device)
        if self._last is not None:
            tree, movable, found = self._last
            if tree.is_unchanged() and {*map(_device_of, movable)} <= {found}:
                return found
        found, module = self.stock(None), self.module
        movable = [x for x in chain(module.parameters(), module.buffers()) if not isinstance(x, PackedParameter)]
        self._last = _Tree(module, ["_modules", "_parameters", "_buffers"]), movable, found
        return found
