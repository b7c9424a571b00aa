"""Converts models in place. Everything that can fail happens before the model is first changed."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ... import env, families
from ...config import DTYPE_NAMES, Execution, InferenceConfig
from ...distributed import groups
from ...engine.linear_tier import LinearTier
from ...engine.runner import Runner
from ...families import multimodal
from ...families.family import UnsupportedModel
from ...runtime import backend
from ...runtime.target import Target
from ...system import resident
from ...weights.precision import Precision
from .. import traits
from ..generation.structured import StructuredGenerate
from ..patching import dtype_boundary
from ..patching.pickling import install_tables
from . import holders, layers, linear
from .casting import Casting
from .fused import FusedConversion
from .handles import install_handles
from .origin import Origin
from .quantizing import FormatSelector, check_patterns
from .towers import Towers


class Converted(NamedTuple):
    settings: InferenceConfig
    """The resolved settings of the first model."""
    runners: list[Runner]
    linear: list[LinearTier]
    towers: list[str]
    """What has become of each tower of the fused multimodal models."""


def convert(model: Any, origins: Sequence[Origin], requested: InferenceConfig, flags: env.Flags) -> Converted:
    """Convert the models that `holders.held_models` finds in `model`. `origins` has one origin for each of them."""
    check_patterns(requested.keep_precision, [origin.model for origin in origins])
    conversions = [_Conversion(origin, requested, flags) for origin in origins]
    tiers = {conversion.model: conversion.linear.tier for conversion in conversions if conversion.linear is not None}
    for held, tier in tiers.items():
        # Warn before anything has changed, since a warning may be raised as an error.
        warnings.warn(_linear_tier_warning(held, tier, requested), stacklevel=4)
    first = conversions[0]
    new_dtypes = [conversion.dtype for conversion in conversions if conversion.dtype != traits.dtype(conversion.model)]
    moves = any(conversion.device != traits.device(conversion.model) for conversion in conversions)
    if model is not first.model and (new_dtypes or moves):
        holders.follow(model, first.device, new_dtypes[0] if new_dtypes else None)
    for conversion in conversions:
        conversion.install()
    runners = [runner for conversion in conversions for part in conversion.fused.values() for runner in part.runners]
    fully_fused = {
        conversion.model: conversion.fused[""].runners[0] for conversion in conversions if "" in conversion.fused
    }
    holders.patch_methods(model, fully_fused)
    if isinstance(model, torch.nn.Module):
        model.eval()
    resident.trim_heap()
    towers = [line for conversion in conversions if conversion.towers for line in conversion.towers.descriptions]
    return Converted(first.settings, runners, list(tiers.values()), towers)


class _Conversion:
    """The constructor checks and packs a model, in the best tier that supports it. Only `install` changes the model."""

    def __init__(self, origin: Origin, requested: InferenceConfig, flags: env.Flags) -> None:
        self.model, self.settings = origin.model, requested
        self.fused: dict[str, FusedConversion] = {}
        """The fused models by path: the model itself, at "", or models inside it."""
        self.linear: linear.LinearConversion | None = None
        self.towers: Towers | None = None
        self.device = groups.local_device(requested, traits.device(self.model))
        _check_device(traits.device(self.model), self.device)
        precision = resolve_precision(requested, origin.dtype, self.device)
        if requested.dtype is None and origin.weights_format is not None:
            precision = replace(precision, weights=origin.weights_format)
        self.dtype, self._original_dtype, self._precision = precision.dtype, origin.dtype, precision
        if requested.replace_with_kernel_inject or requested.mp_size > 1:
            target = Target.resolve(requested, backend.indexed(self.device), flags)
            self.settings = requested.model_copy(update={"dtype": requested.dtype or self.dtype, "device": self.device})
            with self._plain_torch():
                self._pack(origin, precision, target)
        elif precision.weights.quantized or requested.kv_dtype is not None:
            key = f"dtype={precision.weights.name!r}" if precision.weights.quantized else "kv_dtype"
            raise ValueError(f"{key} needs replace_with_kernel_inject=True; DS_KI_FALLBACK runs it on torch")

    @contextmanager
    def _plain_torch(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _pack(self, origin: Origin, precision: Precision, target: Target) -> None:
        quantizing = FormatSelector(origin, self.settings, precision, target)
        is_plain = traits.is_plain_module(self.model)
        is_multimodal = not is_plain and multimodal.is_multimodal(self.model.config)
        try:
            if is_plain:
                raise UnsupportedModel("Only transformers models have a fused path")
            self.fused[""] = FusedConversion(origin, self.settings, precision, target, quantizing)
            self.settings = self.fused[""].settings
            if is_multimodal:
                self.towers = Towers(origin, precision, target, quantizing, self.settings.self_check)
            return
        except UnsupportedModel as error:
            if origin.only_fused:
                raise
            reason = refuse_or_explain(error, self.settings)
        linear.check_packable(self.model)
        self._precision = precision = replace(precision, widened=layers.computes_in_fp32(precision, target))
        execution = InferenceConfig(**{name: getattr(self.settings, name) for name in Execution.model_fields})
        is_composite = is_multimodal or not (is_plain or self.model.config.model_type in families.FAMILIES)
        for path, inner in origin.inside(linear.find_known_models(self.model) if is_composite else ()).items():
            try:
                self.fused[path] = FusedConversion(inner, execution, precision, target, quantizing)
            except UnsupportedModel as error:
                if inner.only_fused:
                    raise
                if (cause := str(error).rstrip(".")) not in reason:
                    reason += f" In {path}: {cause}."
        if self.settings.kv_dtype is not None and not self.fused:
            raise UnsupportedModel(f"{reason} Only a fused model has our cache: leave kv_dtype out.")
        self.linear = linear.LinearConversion(origin, reason, self.fused, self.settings, precision, target, quantizing)

    def install(self) -> None:
        model = self.model
        parts = [part.handles for part in (*self.fused.values(), self.linear, self.towers) if part is not None]
        casting = Casting(model, self._original_dtype, self._precision, self.device)
        with self._plain_torch():
            if handles := {old: new for part in parts for old, new in part.items()}:
                install_handles(model, handles)
            casting.apply(model, buffers_keep_dtype=self.linear is None)
            model.eval()
            if parts:
                model.requires_grad_(False)
                _drop_training_hooks(model)
            if self.towers is not None:
                self.towers.install()
            for stack in self.fused.values():
                stack.install()
        if parts and not traits.is_plain_module(model) and model.can_generate() and "generate" not in vars(model):
            StructuredGenerate(model).install()
        if self._precision.widened:
            dtype_boundary.install(model, self.dtype, self.fused, casting.fp32_modules(model))
        install_tables(model)
        if self.linear is not None:
            setattr(model, linear.ATTRIBUTE, self.linear.tier)


def refuse_or_explain(error: UnsupportedModel, settings: InferenceConfig) -> str:
    """Return the reason why a model is not fused. Raise instead if the settings require it to be fused."""
    reason = f"{str(error).rstrip('.')}."
    if not settings.allow_linear:
        raise error
    if settings.mp_size > 1:
        raise UnsupportedModel(f"{reason} Only a fused model can be split by mp_size: run this one with 1.") from error
    return reason


def _linear_tier_warning(model: Any, tier: LinearTier, requested: InferenceConfig) -> str:
    parts = [f"{len(tier.entries)} packed linear layers"] if tier.entries else []
    parts += [f"a fused {path}" for path in tier.fused]
    gain = " and ".join(parts) or f"no linear layer that packing in {tier.store.precision.weights.name} would speed up"
    message = f"{type(model).__name__} keeps its stock forward, with {gain}. {tier.reason}"
    if tier.entries and requested.calibrates and requested.calibrate is None and traits.is_plain_module(model):
        message += " It is quantized without calibration: for less error, pass a few of its inputs as calibrate=[...]."
    return message


def _check_device(current: torch.device, target: torch.device) -> None:
    if current.type == "meta":
        raise UnsupportedModel("The model has no values: it is on the meta device. Load it without offloading.")
    if target.type == "meta":
        raise ValueError("device='meta' holds no values, so no model can run there")
    if target != current:
        backend.check_present(target)


def _drop_training_hooks(model: torch.nn.Module) -> None:
    """Remove the hooks that gradient checkpointing and PEFT leave. They change no value, but would send every call to
    the stock forward. `disable_input_require_grads` removes only the latest."""
    for hooks in (module._forward_hooks for module in model.modules()):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__qualname__", "").startswith("PreTrainedModel.enable_input_require_grads."):
                del hooks[key]


def resolve_precision(config: InferenceConfig, model_dtype: torch.dtype, device: torch.device) -> Precision:
    keeps_dtype = config.dtype is None or not config.dtype.is_floating_point
    if keeps_dtype and (model_dtype not in DTYPE_NAMES or not model_dtype.is_floating_point):
        raise UnsupportedModel(f"The model is {model_dtype}: pass dtype='fp32', 'fp16' or 'bf16'")
    return Precision.resolve(config.dtype, model_dtype, device, config.kv_dtype)
