"""Notices what users do to modules that our path never calls: hooks, patches, replacements and training mode."""

from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_training = itemgetter("training")


class Watch:
    """It is asked at every forward, so its scans are C loops over flat lists."""

    def __init__(self, root: nn.Module, leave: tuple[str, ...] = ()) -> None:
        """Watches the parameters of `root` and its children, except those in `leave`, but holds no `root` itself."""
        self._children = root._modules
        self._chosen = {name: child for name, child in root.named_children() if name not in leave}
        self._modules = [module for child in self._chosen.values() for module in child.modules()]
        self._hooks = [each for module in self._modules for each in (module._forward_hooks, module._forward_pre_hooks)]
        slots = (each for module in self._modules for each in (module._modules, module._parameters))
        self._slots: list[dict[str, Any]] = [each for each in (root._parameters, *slots) if each]
        self._attributes = list(map(vars, self._modules))
        self._contents = self._read()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _attributes=list(map(vars, state["_modules"])))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_attributes": None}  # Copies of these would not be the copied modules' own.

    def _read(self) -> list[Any]:
        return [
            *map(self._children.get, self._chosen),
            *map(dict.get, self._attributes, repeat("forward")),
            *chain.from_iterable(map(dict.values, self._slots)),
        ]

    def obstacle(self) -> str | None:
        """Why skipping these modules would give another result than calling them, if it might."""
        if any(map(_training, self._attributes)):
            return "training mode (call eval())"
        if any(map(is_users_hook, chain.from_iterable(map(dict.values, filter(None, self._hooks))))):
            return "forward hooks on inner modules (remove them)"
        if _global_forward_hooks or _global_forward_pre_hooks:
            return "forward hooks on all modules (remove them)"
        contents = self._read()
        if len(contents) != len(self._contents) or not all(map(is_, contents, self._contents)):
            return "a module, parameter or forward that was replaced after init_inference"
        return None


def is_users_hook(hook: Any) -> bool:
    """transformers leaves hooks of its own behind once hidden states have been asked for."""
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
