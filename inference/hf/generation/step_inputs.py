"""Phi-3 drops its cache in `generate` when its frequencies change. Before 5.20, transformers then feeds only the
last token, and so loses the text before it."""

from typing import Any

from transformers import GenerationMixin

from ...engine.runner import Runner
from .. import compat
from ..patching.replacement import Replacement

_METHOD = "prepare_inputs_for_generation"


class StepInputs(Replacement):
    """Feeds every token again whenever the family's own method drops the cache."""

    def __init__(self, module: Any, runner: Runner) -> None:
        super().__init__(module, runner, _METHOD)

    @staticmethod
    def applies_to(model: Any) -> bool:
        own = model.can_generate() and getattr(type(model), _METHOD) is not getattr(GenerationMixin, _METHOD)
        return own and _METHOD not in vars(model)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.stock(*args, **kwargs)
        if compat.has_cache(kwargs) and not compat.has_cache(inputs):
            return self.stock(*args, **kwargs | {"next_sequence_length": None})
        return inputs
