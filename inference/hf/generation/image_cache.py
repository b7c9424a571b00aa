"""Keeps the features of recent images, so that another question about one does not run the vision tower again."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from ...engine.media import digest_of
from ...families import multimodal
from ...families.family import Arguments, Wrapper
from ...system import threads
from ..patching.replacement import InstanceMethod
from ..patching.watch import Watch

METHOD = "get_image_features"
_PLAIN = (bool, int, float, str, type(None))
_generating: ContextVar[bool] = ContextVar("generating", default=False)


@contextmanager
def in_use() -> Iterator[None]:
    """Use the cache. Only `generate` may, since it reads no more of the tower's output than the cache keeps."""
    token = _generating.set(True)
    try:
        yield
    finally:
        _generating.reset(token)


class ImageCache(InstanceMethod):
    """Replaces a multimodal base model's `get_image_features` by one with a thread-safe LRU cache."""

    def __init__(self, module: Any, wrapper: Wrapper, megabytes: float) -> None:
        """Construct it after the towers have been converted."""
        super().__init__(module, METHOD)
        self._split_images, self._max_bytes = wrapper.split_images, int(megabytes * 1e6)
        self._watch = Watch(module, METHOD, exclude=(multimodal.text_model_name(module) or "",))
        self._reset()

    @staticmethod
    def applies_to(base_model: Any) -> bool:
        return hasattr(type(base_model), METHOD) and METHOD not in vars(base_model)

    def _reset(self) -> None:
        self._lock = threads.fork_safe_lock()
        self._entries: OrderedDict[int, tuple[Any, int]] = OrderedDict()
        """By digest, the tower's output and its bytes."""

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        module, attributes = super().__getstate__()
        return module, {name: value for name, value in attributes.items() if name not in ("_lock", "_entries")}

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        super().__setstate__(state)
        self._reset()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _generating.get() or not self._max_bytes or self._watch.fallback_reason(self.module):
            return self.stock(*args, **kwargs)
        arguments = dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs
        is_hashable = all(isinstance(leaf, (torch.Tensor, *_PLAIN)) for leaf in tree_leaves(arguments))
        if not is_hashable or not arguments.get("return_dict"):
            return self.stock(*args, **kwargs)
        if self._split_images is None:
            return _joined([self._features(arguments)])
        try:
            images = list(self._split_images(arguments))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # Let transformers name the fault.
            images = []
        return _joined([self._features(image) for image in images]) if images else self.stock(*args, **kwargs)

    def _features(self, arguments: Arguments) -> Any:
        leaves, structure = tree_flatten(dict(sorted(arguments.items())))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        plain = [leaf if isinstance(leaf, _PLAIN) else "tensor" for leaf in leaves]
        key = digest_of(tensors, repr((structure, plain, list(_settings(self.module.config)))))
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        output = self.stock(**arguments)
        if self._split_images is not None:  # These wrappers read only the pooled features.
            kept = {name: output[name] for name in ("pooler_output", "deepstack_features") if name in output}
            output = type(output)(**kept)
        size = sum(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
        if size <= self._max_bytes:
            with self._lock:
                self._entries[key] = output, size
                total = sum(size for _, size in self._entries.values())
                while total > self._max_bytes:
                    total -= self._entries.popitem(last=False)[1][1]
        return output


def _settings(config: Any) -> Iterator[Any]:
    """Yield the values of a config and of its parts. Some wrappers read them at every call."""
    for value in vars(config).values():
        yield list(_settings(value)) if hasattr(value, "to_dict") else value


def _joined(outputs: list[Any]) -> Any:
    """Join the outputs for several images. The result is a new object, since `generate` changes it."""
    if not isinstance(first := outputs[0], dict):
        return first
    fields = {name: [output[name] for output in outputs] for name in first}
    joined = {name: _concatenated(parts) for name, parts in fields.items() if name != "deepstack_features"}
    if "deepstack_features" in fields:  # A list over the layers.
        joined["deepstack_features"] = list(map(_concatenated, zip(*fields["deepstack_features"], strict=True)))
    return type(first)(**joined)


def _concatenated(parts: Iterable[Any]) -> Any:
    first, *others = parts
    if isinstance(first, torch.Tensor):
        return torch.cat([first, *others]) if others else first
    return [item for part in (first, *others) for item in part] if others else first
