"""The forward of a model with a task head. The head stays stock; this tells the body whether it reads padding."""

from typing import Any

import torch

from ...engine.runner import Runner
from ...families.family import Family
from ...system import budget
from ..skeleton import rebuilt
from . import stock_code
from .padding import call_skipping, unread_padding
from .replacement import Replacement
from .watch import Watch

# Other heads choose among all positions (answer spans), or find their token by id and not by the mask.
_PER_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")
_FROM_FIRST_TOKEN = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")


def stock_class_name(model: Any) -> str:
    """The transformers class that the model behaves as; empty if a subclass overrides any of its methods."""
    classes = type(model).__mro__
    stock = next((each for each in classes if each.__module__.startswith("transformers.models.")), None)
    own = [vars(each) for each in classes if stock is not None and each not in stock.__mro__]
    methods = {name for names in own for name, value in names.items() if callable(value)} - {"__init__"}
    return "" if stock is None or any(hasattr(stock, name) for name in methods) else stock.__name__


def in_task_head(model: Any, family: Family, path: str) -> bool:
    """Whether the module at this path is called as usual: it lies around the fused stacks, or is a stem or a pooler."""
    first, _, rest = path.partition(".")
    if model is not model.base_model:
        return bool(path) and not (first == model.base_model_prefix and family.fuses(rest))
    return bool(path) and not family.fuses(path)


def _has_stock_head(model: Any, family: Family) -> bool:
    """Whether its modules are of the classes that transformers puts there."""
    built = {path: type(module) for path, module in rebuilt(model).named_modules()}
    return all(
        built.get(path, type(module)) is type(module) and not stock_code.foreign_author(module.forward)
        for path, module in model.named_modules()
        if in_task_head(model, family, path)
    )


class TaskForward(Replacement):
    collective = True

    def __init__(self, module: Any, runner: Runner, family: Family) -> None:
        super().__init__(module, runner)
        name, encoder = stock_class_name(module), not runner.model.stack.causal
        self._per_token = name.endswith(_PER_TOKEN)
        self._from_first = encoder and name.endswith(_FROM_FIRST_TOKEN) and _has_stock_head(module, family)
        self._names = list(self.__signature__.parameters)

    def install(self) -> None:
        """After the other forwards have been replaced. It watches the modules that are given the body's output."""
        model = self.module
        body = [f"{model.base_model_prefix}.{name}" for name in model.base_model._modules if name != "pooler"]
        self._watch = Watch(model, leave=tuple(body))
        super().install()

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        ids, kept = given.get("input_ids"), given.get("logits_to_keep")
        everywhere = not isinstance(kept, torch.Tensor) and not kept
        if everywhere and isinstance(ids, torch.Tensor):
            size = ids.numel() * self.runner.model.logits_size * self.runner.dtype.itemsize
            budget.require(size, self.runner.device, "The logits")  # Now, and not after the body has run.
        return call_skipping(self.runner if self._leaves_padding(given) else None, self.stock, args, kwargs)

    def _leaves_padding(self, given: dict[str, Any]) -> bool:
        mask, kept, config = given.get("attention_mask"), given.get("logits_to_keep"), self._attributes["config"]
        if not isinstance(mask, torch.Tensor):
            return False
        if any(given.get(name) or getattr(config, name) for name in ("output_hidden_states", "output_attentions")):
            return False
        unread = self._from_first
        if self._per_token and given.get("labels") is None:
            # generate keeps the last logits, and continues a right-padded row from its padding.
            last_only = type(kept) is int and kept > 0 and mask.dim() == 2 and bool(mask[:, -kept:].all())
            unread = last_only or unread_padding.get() is self.runner
        return unread and not self._watch.fallback_reason(self.module)
