"""The forward of a multimodal base model. Text goes straight to the fused text model.

The stock forward would hand that model embeddings and dense masks, which are slower than token ids and a 2-D mask. It
still runs for everything but plain text, and then calls the fused text model itself.
"""

import inspect
from typing import Any

import torch
from transformers.utils import ModelOutput

from ...engine.runner import Runner
from ...families.family import UnsupportedModel, Wrapper
from .. import compat
from .forward import Forward
from .watch import Watch


def find_media(wrapper: Wrapper, arguments: dict[str, Any], ids: Any = None) -> str | None:
    """Name what a call has beyond text, if it has anything: an argument of the wrapper, or a token among `ids`."""
    if not wrapper.is_described:
        return "an unknown wrapper"
    for name, value in arguments.items():
        if name in wrapper.arguments and name not in wrapper.ignores and not _is_absent(name, value):
            return name
    if isinstance(ids, torch.Tensor) and wrapper.find_placeholder(ids.flatten().tolist()) is not None:
        return "a placeholder token"
    return None


def text_arguments(wrapper: Wrapper, arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in wrapper.arguments}


def _is_absent(name: str, value: Any) -> bool:
    """Processors return token types for text too, as zeros. `generate` may add an empty dict of the towers' outputs."""
    if name.endswith("token_type_ids") and isinstance(value, torch.Tensor):
        return not value.any()
    return value is None or (type(value) is dict and not value)


class WrapperForward(Forward):
    def __init__(self, module: Any, runner: Runner, wrapper: Wrapper, text_model: str) -> None:
        super().__init__(module, runner)
        self._wrapper, self._text_model = wrapper, text_model
        self._output_class = _output_class(type(module))

    def install(self) -> None:
        self._watch = Watch(self.module, exclude=tuple(self.module._modules))
        super().install()

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        arguments, module = self._by_name(args, kwargs), self.module
        if not self._is_plain_text(arguments) or self._watch.fallback_reason(module):
            return self.stock(*args, **kwargs)
        given = text_arguments(self._wrapper, arguments) | {"return_dict": True}
        unset = (name for name in self._wrapper.config_arguments if given.get(name) is None)
        text_output = module._modules[self._text_model](
            **given | {name: getattr(module.config, name) for name in unset}
        )
        output, return_dict = self._output_class(**text_output), arguments.get("return_dict")
        return output if (module.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _is_plain_text(self, arguments: dict[str, Any]) -> bool:
        """Tell whether the stock forward would give just what the text model gives."""
        ids, positions = arguments.get("input_ids"), arguments.get("position_ids")
        if not isinstance(ids, torch.Tensor) or arguments.get("inputs_embeds") is not None:
            return False
        if arguments.get("is_causal") is not None or find_media(self._wrapper, arguments, ids):
            return False
        if compat.has_cache(arguments):
            return positions is not None or self._attributes.get(self._wrapper.position_offsets) is None
        # A wrapper that makes the masks does so before any cache exists, and so always splits packed sequences.
        if isinstance(positions, torch.Tensor) and arguments.get("attention_mask") is None:
            return bool((positions.diff() == 1).all())
        return True


def _output_class(wrapper_class: Any) -> Any:
    """Return the class that a wrapper's forward builds. Its name differs between releases of transformers, and the
    forward's annotation may name another."""
    forward = inspect.unwrap(wrapper_class.forward)
    for candidate in map(forward.__globals__.get, reversed(forward.__code__.co_names)):
        if isinstance(candidate, type) and issubclass(candidate, ModelOutput):
            return candidate
    raise UnsupportedModel(f"The forward of {wrapper_class.__name__} builds no output class of transformers")
