"""Lets `generate` take the features of an image that it has seen from the feature cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from ...engine.media import digest_of
from ...engine.runner import Runner
from ...families import multimodal
from ...families.family import Arguments, Wrapper
from ..patching.replacement import InstanceMethod
from ..patching.watch import Watch

METHOD = "get_image_features"
_TOWER_STATES = ("last_hidden_state", "hidden_states", "attentions")  # Large, and not read beside the pooled features.
_PLAIN = (bool, int, float, str, type(None))
_salt: ContextVar[str | None] = ContextVar("image_cache_salt", default=None)
"""None while the cache is not in use."""


@contextmanager
def in_use(salt: str = "") -> Iterator[None]:
    """Use the cache. Only `generate` may, since it reads no more of the tower's output than the cache keeps."""
    token = _salt.set(salt)
    try:
        yield
    finally:
        _salt.reset(token)


class ImageCache(InstanceMethod):
    """Replaces a multimodal base model's `get_image_features`."""

    def __init__(self, module: Any, wrapper: Wrapper, runner: Runner) -> None:
        """Construct it after the towers have been converted."""
        super().__init__(module, METHOD)
        self._split_images, self._runner = wrapper.split_images, runner
        self._watch = Watch(module, METHOD, exclude=(multimodal.text_model_name(module) or "",))

    @staticmethod
    def applies_to(model: Any) -> bool:
        """Another library's module, such as PEFT's, may have switches that no watch knows of."""
        modules = (module for tower in multimodal.towers(model).values() for module in tower.modules())
        is_stock = all(type(module).__module__.startswith(("torch.", "transformers.")) for module in modules)
        return is_stock and hasattr(type(model.base_model), METHOD) and METHOD not in vars(model.base_model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_wanted = _salt.get() is not None and self._runner.prefix_cache.image_features.max_bytes
        if (
            not is_wanted
            or torch.is_autocast_enabled(self._runner.device.type)
            or self._watch.fallback_reason(self.module)
        ):
            return self.stock(*args, **kwargs)
        arguments = dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs
        is_hashable = all(isinstance(leaf, (torch.Tensor, *_PLAIN)) for leaf in tree_leaves(arguments))
        if not is_hashable or not arguments.get("return_dict"):
            return self.stock(*args, **kwargs)
        try:
            images = [arguments] if self._split_images is None else list(self._split_images(arguments))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # Let transformers name the fault.
            images = []
        return _joined([self._features(image) for image in images]) if images else self.stock(*args, **kwargs)

    def _features(self, arguments: Arguments) -> Any:
        leaves, structure = tree_flatten(dict(sorted(arguments.items())))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        plain = [leaf if isinstance(leaf, _PLAIN) else "tensor" for leaf in leaves]
        owner = id(self._runner), _salt.get()  # Several models may share the cache.
        digest = digest_of(tensors, repr((owner, structure, plain, list(_settings(self.module.config)))))
        cache = self._runner.prefix_cache.image_features
        if (output := cache.find(digest)) is None:
            output = self.stock(**arguments)
            if getattr(output, "pooler_output", None) is not None:
                output = type(output)(**{name: x for name, x in output.items() if name not in _TOWER_STATES})
            cache.insert(digest, output, sum(x.nbytes for x in tree_leaves(output) if isinstance(x, torch.Tensor)))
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
