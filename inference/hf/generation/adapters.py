"""The LoRA adapters of a call of `generate`. Each row keeps the one that it starts with, whatever PEFT does later."""

from typing import Any

from ...batching.adapters import Adapter
from ...families.family import Family
from ..patching import adapter_names
from ..patching.lora import StackLora, UnfusedAdapter
from ..patching.peft_layers import is_lora_linear
from ..patching.watch import has_user_hooks
from .stock_loop import NeedsStockLoop


class GenerationAdapters:
    def __init__(self, model: Any, family: Family) -> None:
        """Construct it after the forwards have been replaced."""
        self._path = family.body
        self._lora: StackLora = vars(model.base_model.get_submodule(self._path))["forward"].lora

    def fallback_reason(self, model: Any) -> str | None:
        """Describe the call's adapters if our loop cannot apply them. It skips only the decoder and the LM head."""
        if is_lora_linear(head := model.get_output_embeddings()):
            chosen = adapter_names.names_for(head)
            names = () if head.disable_adapters else head.active_adapters if chosen is None else chosen.names
            if any(name in head.lora_A for name in names) or head.merged_adapters or has_user_hooks(head):
                return "a LoRA adapter on the LM head"
        try:
            return self._current(model).fallback_reason()
        except UnfusedAdapter as error:
            return str(error)

    def for_rows(self, model: Any, rows: int, is_expanded: bool) -> list[Adapter | None]:
        try:
            return adapter_names.for_rows(self._current(model).choose() or [None], rows, is_expanded)
        except UnfusedAdapter as error:
            raise NeedsStockLoop(str(error)) from None

    def _current(self, model: Any) -> StackLora:
        self._lora.refresh(model.base_model.get_submodule(self._path))
        return self._lora
