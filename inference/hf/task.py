"""The forward of a model with a task head. The head stays stock; this tells the body whether it reads padding."""

from contextvars import ContextVar
from typing import Any

import torch

from ..engine import budget
from ..engine.runner import Runner
from .replacement import Replacement

reads_padding: ContextVar[bool] = ContextVar("reads_padding", default=False)

_PER_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")
_FROM_FIRST_TOKEN = ("ForSequenceClassification", "ForMultipleChoice", "ForPreTraining", "ForNextSentencePrediction")


def stock_class_name(model: Any) -> str:
    """The transformers class that the model behaves as; empty if a subclass overrides any of its methods."""
    classes = type(model).__mro__
    stock = next((each for each in classes if each.__module__.startswith("transformers.models.")), None)
    own = [vars(each) for each in classes if stock is not None and each not in stock.__mro__]
    methods = {name for names in own for name, value in names.items() if callable(value)} - {"__init__"}
    return "" if stock is None or any(hasattr(stock, name) for name in methods) else stock.__name__


class TaskForward(Replacement):
    def __init__(self, module: Any, runner: Runner) -> None:
        super().__init__(module, runner)
        # Other heads choose among all positions (answer spans), or find their token by id and not by the mask.
        known = _PER_TOKEN if runner.model.config.triangular_masking else _PER_TOKEN + _FROM_FIRST_TOKEN
        self._may_skip = stock_class_name(module).endswith(known)
        self._names = list(self.__signature__.parameters)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        ids, mask, kept = given.get("input_ids"), given.get("attention_mask"), given.get("logits_to_keep")
        everywhere = not isinstance(kept, torch.Tensor) and not kept
        if (head := self.runner.model.head) is not None and everywhere and isinstance(ids, torch.Tensor):
            size = ids.numel() * head.outputs * self.runner.dtype.itemsize
            budget.require(size, self.runner.device, "The logits")  # Now, and not after the body has run.
        reads = not self._may_skip or given.get("labels") is not None
        if not everywhere and isinstance(mask, torch.Tensor) and mask.dim() == 2:
            reads = reads or not mask[:, -1:].all()  # generate continues a right-padded row from its padding.
        token = reads_padding.set(reads)
        try:
            return self.stock(*args, **kwargs)
        finally:
            reads_padding.reset(token)
