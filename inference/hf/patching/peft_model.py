"""Connects PEFT's wrappers to a converted model, whether they were put around it before its conversion or after."""

from contextlib import AbstractContextManager
from typing import Any, NoReturn

from torch import nn

from ...engine import InferenceEngine
from . import adapter_names
from .parameter import PackedParameter, ReadOnlyError, RefuseCasting
from .peft_layers import is_peft_class
from .replacement import InstanceMethod

_PASSES_NAMES = "_enable_peft_forward_hooks"


class _ChooseAdapters(InstanceMethod):
    """Replaces the method of `LoraModel` through which every `PeftModel` hands `adapter_names` to the layers."""

    def __call__(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        if kwargs.get("alora_offsets") is not None:
            return self.stock(*args, **kwargs)
        return adapter_names.choosing(self.module.model, kwargs.get("adapter_names"), args, kwargs)


class _RefuseUnmerging(InstanceMethod):
    """PEFT forgets that an adapter is merged before it writes to the weights, so it must be stopped before that."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ReadOnlyError(
            f"The adapter {self.module.merged_adapters[0]!r} was merged into weights that are now packed, so it cannot "
            "be unmerged, disabled or switched. Call unmerge_adapter() before init_inference."
        )


def _is_converted(model: Any) -> bool:
    return isinstance(model, nn.Module) and isinstance(vars(model).get("_apply"), RefuseCasting)


def _connect(tuner: nn.Module, model: Any) -> None:
    if is_peft_class(type(tuner), "tuners.lora.model", "LoraModel") and _is_converted(model):
        _ChooseAdapters(tuner, _PASSES_NAMES).install()


def connect_wrappers(holder: nn.Module) -> None:
    """Connect the wrappers in `holder`, whose models have just been converted."""
    for module in holder.modules():
        _connect(module, module._modules.get("model"))
        if vars(module).get("merged_adapters") and any(isinstance(x, PackedParameter) for x in module.parameters()):
            _RefuseUnmerging(module, "unmerge").install()


def _on_new_submodule(parent: nn.Module, name: str, child: Any) -> nn.Module | None:
    """Notice a PEFT tuner that takes a converted model. One that is given an engine gets the engine's model instead:
    PEFT matches saved weights to layers by their paths, which would otherwise begin with "module"."""
    if name != "model" or not type(parent).__module__.startswith("peft.tuners."):
        return None
    model = child.module if isinstance(child, InferenceEngine) else child
    _connect(parent, model)
    return model


nn.modules.module.register_module_module_registration_hook(_on_new_submodule)  # type: ignore[arg-type]
