"""Detects changes to the modules that the fused forward never calls, and to their classes and functions."""

import copy
import gc
import re
from collections.abc import Iterator
from importlib import import_module
from itertools import repeat
from operator import is_
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.hooks import RemovableHandle

from ...families import rope
from . import stock_code
from .adapter_names import pass_names
from .peft_layers import is_lora_linear
from .pickling import HandleTable
from .replacement import InstanceMethod

# Attributes that change no result in eval mode. Hooks, children and `training` are looked at separately.
HARMLESS_ATTRIBUTES = re.compile(
    r"^_|^p$|drop|^training$|^inplace$|^(in|out)_features$|^(embedding_dim|num_embeddings)$"
    r"|^(scale_grad_by_freq|sparse|elementwise_affine|chunk_size_feed_forward|seq_len_dim)$"
    r"|^(generation_config|gradient_checkpointing|name_or_path|warnings_issued|loss_type|rope_deltas)$"
    r"|tied_weights"
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_SAME_IN_TRAINING = (nn.Linear, nn.LayerNorm, nn.Embedding)  # These compute the same in training mode.
_PLAIN = (bool, int, float, str, tuple, type(None))
_MISSING = object()


class Watch:
    """Compares a module and its submodules with their state at conversion. That is slow, so the result is cached for as
    long as a `_Fingerprint` matches. It holds no reference to the module itself, which would be a cycle."""

    def __init__(
        self, root: nn.Module, method: str = "forward", exclude: tuple[str, ...] = (), allows_lora: bool = False
    ) -> None:
        """`method` is the root's method that runs the check. `exclude` has the paths of submodules that are called as
        usual, and so are not watched. If it `allows_lora`, a LoRA layer around a module is no change, and the caller
        must account for `lora_layers`."""
        self._method, self._excluded, self._allows_lora = method, exclude, allows_lora
        self._expected: dict[str, tuple[type, dict[str, Any]]] = {
            path: (type(module), HandleTable(self._state(path, module))) for path, module in self._modules(root)
        }
        classes = dict.fromkeys(cls for cls, _ in self._expected.values())
        self._code = {ref: getattr(*ref) for cls in classes for ref in stock_code.function_refs(cls)}
        self._last: tuple[_Fingerprint, str | None, dict[str, Any]] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watch":
        memo[id(self)] = clone = object.__new__(Watch)
        vars(clone).update(vars(self), _expected=copy.deepcopy(self._expected, memo), _last=None)
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """Pickle functions as their labels, since the other process may have patched one before the model arrives."""
        code = [
            (owner if isinstance(owner, type) else owner.__name__, name, stock_code.label(original))
            for (owner, name), original in self._code.items()
        ]
        return vars(self) | {"_code": code, "_last": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _code={})
        for owner, name, label in state["_code"]:
            ref = import_module(owner) if isinstance(owner, str) else owner, name
            self._code[ref] = found if stock_code.label(found := _get(*ref)) == label else label

    def fallback_reason(self, root: nn.Module) -> str | None:
        """Return why skipping these modules might give a different result than calling them, or None."""
        if (_global_forward_hooks or _global_forward_pre_hooks) and len(self._expected) > 1:
            return "forward hooks on all modules (remove them)"
        if mode := stock_code.active_mode():
            return mode
        if (last := self._last) is None or not last[0].matches(root):
            # A module that was only attached, such as a new head, is never called.
            modules = {path: module for path, module in self._modules(root) if path in self._expected}
            self._last = last = _Fingerprint(modules, self._code), self._find_change(modules), _lora_layers(modules)
        return last[1]

    @property
    def lora_layers(self) -> dict[str, Any]:
        """The LoRA layers that `fallback_reason` last found, by their paths."""
        return {} if (last := self._last) is None else last[2]

    def _modules(self, module: Any, path: str = "") -> Iterator[tuple[str, nn.Module]]:
        yield path, module
        for name, child in module._modules.items():
            inner = f"{path}.{name}" if path else name
            if child is not None and inner not in self._excluded:
                looks_through = self._allows_lora and is_lora_linear(child)
                yield from self._modules(child.base_layer if looks_through else child, inner)

    def _state(self, path: str, module: nn.Module) -> dict[str, Any]:
        state = {name: vars(module)[name] for name in _settings(module)} | module._parameters | module._buffers
        state |= {name: child is None for name, child in module._modules.items()}
        if isinstance(module, nn.ModuleList | nn.Sequential):
            state["length"] = len(module)
        unused = ("padding_idx",) if isinstance(module, nn.Embedding) else ()  # It only stops a gradient.
        # The root's config has a watch of its own.
        for name in *rope.overwritten_attributes(module), *unused, *(() if path else ("config", *self._excluded)):
            state.pop(name, None)
        return state

    def _find_change(self, modules: dict[str, nn.Module]) -> str | None:
        inner = [module for path, module in modules.items() if path]
        if any(module.training and type(module) not in _SAME_IN_TRAINING for module in inner):
            return "training mode (call eval())"
        if any(map(has_user_hooks, inner)):
            return "forward hooks on inner modules (remove them)"
        if lora_path := next((path for path, module in modules.items() if is_lora_linear(module)), None):
            return f"a LoRA adapter on {lora_path}"
        change = next(self._changes(modules), None)
        return change and f"{change.lstrip('.')}, which was changed after init_inference"

    def _changes(self, modules: dict[str, nn.Module]) -> Iterator[str]:
        for path, (cls, expected) in self._expected.items():
            if type(module := modules.get(path)) is not cls or module is None:
                yield path or "the model's class"
                continue
            found = self._state(path, module)
            yield from (f"{path}.{name}" for name in expected if not _same(expected[name], found.get(name, _MISSING)))
            yield from (f"{path}.{name}" for name in patched_methods(module) if path or name != self._method)
        for (owner, name), original in self._code.items():
            if (found := _get(owner, name)) != original and not (
                isinstance(original, str) and stock_code.label(found) == original
            ):
                yield f"{owner.__name__}.{name}"


def _lora_layers(modules: dict[str, nn.Module]) -> dict[str, Any]:
    children = (
        (f"{path}.{name}".lstrip("."), child) for path in modules for name, child in modules[path]._modules.items()
    )
    return {path: child for path, child in children if path in modules and is_lora_linear(child)}


def has_user_hooks(module: nn.Module) -> bool:
    """Tell whether the module has forward hooks, apart from ours, and those that transformers leaves after collecting
    states."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = (hook for name in _HOOKS for hook in vars(module)[name].values() if hook is not pass_names)
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def _get(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _settings(module: nn.Module) -> list[str]:
    """Return the names of the plain attributes that the module's forward may read."""
    names = list(vars(module))  # Another thread may be adding one, as PEFT does when it attaches an adapter.
    return [name for name in names if not HARMLESS_ATTRIBUTES.search(name) and not _is_method(module, name)]


def _is_method(module: nn.Module, name: str) -> bool:
    return callable(getattr(type(module), name, None))


def _overridden_methods(module: nn.Module) -> list[str]:
    """Return the names of the methods that the instance overrides."""
    return [name for name in list(vars(module)) if _is_method(module, name)]


def patched_methods(module: nn.Module) -> Iterator[str]:
    """Yield the names of the methods that the user has patched on the instance. Wrappers such as PEFT's and
    accelerate's leave the stock method behind there, which does not count."""
    for name in _overridden_methods(module):
        method = vars(module)[name]
        if not isinstance(method, InstanceMethod) and method != getattr(type(module), name).__get__(module):
            yield name


def _same(old: Any, new: Any) -> bool:
    if old is new or (isinstance(old, _PLAIN) and isinstance(new, _PLAIN)):
        return old is new or old == new
    # `model.to(dtype)` rounds RoPE's frequencies even if it leaves the weights alone. Ours keep their precision.
    is_buffer = getattr(old, "_is_param", None) is False and getattr(new, "shape", None) == old.shape
    return is_buffer and not new.requires_grad and new.dtype != old.dtype and old.to(new).equal(new)


class _Fingerprint:
    """A cheap snapshot of everything that a `Watch`'s result depends on. It is checked at every forward, when the last
    one has pushed all of this out of the processor's caches, so the check is a few C loops that touch little memory."""

    def __init__(self, modules: dict[str, nn.Module], code: Any) -> None:
        root = modules[""]
        self._inner = [module for module in modules.values() if module is not root]
        self._attributes = list(map(vars, modules.values()))
        self._with_config = [vars(module) for module in self._inner if "config" in vars(module)]
        self._root_methods = _overridden_methods(root)
        entries = [(vars(root), name) for name in _settings(root)] + [
            (vars(module), name)
            for module in self._inner
            for name in (
                *_settings(module),
                *_overridden_methods(module),
                *([] if type(module) in _SAME_IN_TRAINING else ["training"]),
            )
        ]
        self._dicts, self._keys = [holder for holder, _ in entries], [name for _, name in entries]
        self._owners, self._names = map(list, zip(*code, strict=True))
        self._next_hook_id, self._hooks = RemovableHandle.next_id, self._hook_tables()
        self._has_hooks = any(map(has_user_hooks, self._inner))
        slots = [vars(module)[name] for module in modules.values() for name in ("_modules", "_parameters", "_buffers")]
        slots += [layer._modules for layer in _lora_layers(modules).values()]
        self._filled_tables = list(filter(None, slots + self._hooks))
        self._empty_hook_tables = [table for table in self._hooks if not table]
        self._snapshot = self._read(root)

    def _hook_tables(self) -> list[Any]:
        return [vars(module)[name] for module in self._inner for name in _HOOKS]

    def _read(self, root: nn.Module) -> tuple[Any, ...]:
        return (
            gc.get_referents(*self._filled_tables),  # Their values, at half the cost of any other way.
            type(root),
            # The root's replacements hold watches, so holding them here would be a cycle.
            [isinstance(method, InstanceMethod) or method for method in map(vars(root).get, self._root_methods)],
            [*map(type, self._inner)],
            [*map(len, self._attributes)],
            [
                id(attributes.get("config")) for attributes in self._with_config
            ],  # Equal configs may select another attention.
            [*map(dict.get, self._dicts, self._keys)],
            [*map(getattr, self._owners, self._names, repeat(None))],
        )

    def matches(self, root: nn.Module) -> bool:
        # Hooks are often cleared by giving the module a new table, which matters if it had some or then gets some.
        if self._has_hooks or self._next_hook_id != RemovableHandle.next_id:
            if not all(map(is_, self._hook_tables(), self._hooks)):
                return False
            self._next_hook_id = RemovableHandle.next_id
        return not any(self._empty_hook_tables) and equal(self._read(root), self._snapshot)


def equal(first: Any, second: Any) -> bool:
    """Compare two containers, whose items compare by identity first. Two different tensors count as unequal."""
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):
        return False
