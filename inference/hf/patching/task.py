"""The forward of a model with a task head. The head stays stock; this tells the base model if padding is read."""

from typing import Any

import torch

from ...engine.runner import Runner
from ...families.family import Family
from ...system import budget
from .. import compat
from ..skeleton import rebuild_from_config
from . import stock_code
from .padding import call_skipping_padding, unread_padding
from .replacement import Replacement
from .watch import Watch

# Other heads choose among all positions (answer spans), or find their token by id and not by the mask.
_PER_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")
_FROM_FIRST_TOKEN = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")


def stock_class_name(model: Any) -> str:
    """Return the name of the transformers class that the model behaves as, or "" if a subclass overrides a method."""
    classes = type(model).__mro__
    stock = next((cls for cls in classes if cls.__module__.startswith("transformers.models.")), None)
    subclass_dicts = [vars(cls) for cls in classes if stock is not None and cls not in stock.__mro__]
    methods = {name for names in subclass_dicts for name, value in names.items() if callable(value)} - {"__init__"}
    return "" if stock is None or any(hasattr(stock, name) for name in methods) else stock.__name__


def in_task_head(model: Any, family: Family, path: str) -> bool:
    """Tell whether the module at this path is called as usual: it is outside the fused stacks, or a stem or a
    pooler."""
    first, _, rest = path.partition(".")
    if model is not model.base_model:
        return bool(path) and not (first == model.base_model_prefix and family.fuses(rest))
    return bool(path) and not family.fuses(path)


def _has_stock_head(model: Any, family: Family) -> bool:
    """Tell whether the task head's modules have the classes that transformers gives them, and stock forwards."""
    built = {path: type(module) for path, module in rebuild_from_config(model).named_modules()}
    return all(
        built.get(path, type(module)) is type(module) and not stock_code.foreign_module(module.forward)
        for path, module in model.named_modules()
        if in_task_head(model, family, path)
    )


class TaskForward(Replacement):
    collective = True

    def __init__(self, module: Any, runner: Runner, family: Family) -> None:
        super().__init__(module, runner)
        name, encoder = stock_class_name(module), not runner.model.stack.causal
        self._per_token = name.endswith(_PER_TOKEN) or bool(family.wrapper and module.can_generate())
        self._from_first_token = encoder and name.endswith(_FROM_FIRST_TOKEN) and _has_stock_head(module, family)
        self._argument_names = list(self.__signature__.parameters)

    def install(self) -> None:
        """Install this after the other forwards. It starts to watch the modules that receive the base model's
        output."""
        model = self.module
        body = [f"{model.base_model_prefix}.{name}" for name in model.base_model._modules if name != "pooler"]
        self._watch = Watch(model, exclude=tuple(body), allows_lora=True)
        super().install()

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._argument_names, args, strict=False)) | kwargs
        ids, logits_to_keep = arguments.get("input_ids"), arguments.get("logits_to_keep")
        keeps_all_logits = not isinstance(logits_to_keep, torch.Tensor) and not logits_to_keep
        if keeps_all_logits and isinstance(ids, torch.Tensor):
            size = ids.numel() * self.runner.model.logits_size * self.runner.dtype.itemsize
            budget.require(size, self.runner.device, "The logits")  # Now, and not after the body has run.
        return call_skipping_padding(
            self.runner if self._ignores_padding(arguments) else None, self.stock, args, kwargs
        )

    def _ignores_padding(self, arguments: dict[str, Any]) -> bool:
        mask, logits_to_keep, config = (
            arguments.get("attention_mask"),
            arguments.get("logits_to_keep"),
            self._attributes["config"],
        )
        if not isinstance(mask, torch.Tensor):
            return False
        if any(
            arguments.get(name) or compat.config_option(config, name)
            for name in ("output_hidden_states", "output_attentions")
        ):
            return False
        unread = self._from_first_token
        if self._per_token and arguments.get("labels") is None:
            # generate keeps the last logits, and continues a right-padded row from its padding.
            last_only = (
                type(logits_to_keep) is int
                and logits_to_keep > 0
                and mask.dim() == 2
                and bool(mask[:, -logits_to_keep:].all())
            )
            unread = last_only or unread_padding.get() is self.runner
        return unread and not self._watch.fallback_reason(self.module)
