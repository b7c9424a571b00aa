"""Recognizes PEFT's modules by the names of their classes, since PEFT may not be installed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

_LOADERS = {"load_adapter", "inject_adapter", "set_peft_model_state_dict", "hotswap_adapter_from_state_dict"}


def is_peft_class(cls: type, module_name: str, name: str) -> bool:
    return cls.__name__ == name and cls.__module__ == f"peft.{module_name}"


def is_lora_linear(module: Any) -> bool:
    """Tell whether this is the layer that LoRA puts around a `Linear` or a `Conv1D`."""
    return is_peft_class(type(module), "tuners.lora.layer", "Linear")


def find_peft_layers(module: Any) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield each layer that PEFT has put in the place of a submodule, after its parent and its name there."""
    for name, child in list(module._modules.items()):
        if child is None:
            continue
        if hasattr(type(child), "adapter_layer_names"):
            yield module, name, child
        if not is_lora_linear(child) or child._modules["base_layer"]._modules:
            yield from find_peft_layers(child)


def is_loading_adapter() -> bool:
    """Tell whether this thread is loading an adapter. PEFT and transformers then ask for the whole model's
    `state_dict`, but read only its keys and shapes, so the packed weights need not be unpacked."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in _LOADERS and "peft" in frame.f_globals.get("__name__", "").split("."):
            return True
        frame = frame.f_back
    return False


def variant_of(attributes: dict[str, Any], name: str) -> str | None:
    """Describe what one adapter computes beyond `x A' B' * scaling`, in the LoRA layer with these attributes."""
    if (variant := attributes["lora_variant"].get(name)) is not None:
        return type(variant).__name__
    return "lora_bias=True" if attributes["lora_bias"].get(name) else None


@contextmanager
def lora_detached(models: Sequence[nn.Module]) -> Iterator[None]:
    """Take the LoRA layers out of models while they are converted, so that each is checked and packed as its base
    model. With any other kind of adapter they are left whole, and get the linear tier."""
    layers = [place for model in models for place in find_peft_layers(model) if hasattr(place[2], "base_layer")]
    if not all(_is_plain_lora(layer) for _, _, layer in layers):
        layers = []
    for parent, name, layer in layers:
        parent._modules[name] = layer.base_layer
    try:
        yield
    finally:
        for parent, name, layer in layers:
            parent._modules[name] = layer
    for _, _, layer in layers:
        weight = layer.base_layer.weight
        for part in layer.lora_A, layer.lora_B:  # As PEFT does, this never narrows an adapter to its model's dtype.
            with torch.inference_mode(False):
                part.to(weight.device, torch.float32 if weight.dtype == torch.float32 else None).requires_grad_(False)
        layer.eval()


def _is_plain_lora(layer: Any) -> bool:
    is_innermost = is_lora_linear(layer) and not layer.base_layer._modules
    return is_innermost and not any(variant_of(vars(layer), name) for name in layer.lora_A)
