"""The hooks with which transformers collects a forward's hidden states and attention weights.

They stay on the modules afterwards, and are closures that no pickler can send. LLaVA collects its tower's hidden states
for every image, so its model could not be pickled after the first one.
"""

import inspect
from collections import OrderedDict
from typing import Any

from torch import nn
from transformers.utils import output_capturing


def collects_attentions() -> bool:
    return "attentions" in (output_capturing._active_collector.get() or ())


def keep_picklable(root: nn.Module) -> None:
    for module in root.modules():
        module._forward_hooks = _Hooks(module._forward_hooks)


class _Hooks(OrderedDict[int, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Hooks, ([(key, _Hook(hook) if _is_capturing(hook) else hook) for key, hook in self.items()],)


def _is_capturing(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == output_capturing.__name__


class _Hook:
    """Unpickles as a new hook with the same settings."""

    def __init__(self, hook: Any) -> None:
        names = inspect.signature(output_capturing.install_output_capuring_hook).parameters
        self._settings = {name: x for name, x in inspect.getclosurevars(hook).nonlocals.items() if name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_hook, (self._settings,)


def _new_hook(settings: dict[str, Any]) -> Any:
    output_capturing.install_output_capuring_hook(holder := nn.Identity(), **settings)
    (hook,) = holder._forward_hooks.values()
    return hook
