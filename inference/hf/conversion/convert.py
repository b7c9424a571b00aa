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
from ...families.family import UnsupportedModel
from ...runtime import backend
from ...runtime.target import Target
from ...system import resident
from ...weights.precision import Precision
from ..patching import dtype_boundary
from ..patching.pickling import install_tables
from . import holders, layers, linear
from .casting import Casting
from .fused import FusedConversion
from .handles import install_handles
from .origin import Origin
from .quantizing import Quantizing, check_patterns


class Converted(NamedTuple):
    settings: InferenceConfig
    """The first model's."""
    runners: list[Runner]
    linear: list[LinearTier]


def convert(model: Any, origins: Sequence[Origin], requested: InferenceConfig, flags: env.Flags) -> Converted:
    """There is an origin for each transformers model that `model` is or holds."""
    check_patterns(requested.keep_precision, [origin.model for origin in origins])
    conversions = [_Conversion(origin, requested, flags) for origin in origins]
    tiers = {each.model: each.linear.tier for each in conversions if each.linear is not None}
    for each, tier in tiers.items():
        warnings.warn(_announcement(each, tier), stacklevel=4)  # It may be an error, so nothing has changed yet.
    first, cast = conversions[0], [each.dtype for each in conversions if each.dtype != each.model.dtype]
    if cast or any(each.device != each.model.device for each in conversions):
        holders.follow(model, first.device, cast[0] if cast else None)
    for conversion in conversions:
        conversion.install()
    runners = [runner for each in conversions for part in each.fused.values() for runner in part.runners]
    whole = {each.model: each.fused[""].runners[0] for each in conversions if "" in each.fused}
    holders.keep_skipping_padding(model, whole)
    if isinstance(model, torch.nn.Module):
        model.eval()
    resident.trim_heap()
    return Converted(first.settings, runners, list(tiers.values()))


class _Conversion:
    """Making one checks and packs a model, in the best tier that it can have. Only `install` changes it."""

    def __init__(self, origin: Origin, requested: InferenceConfig, flags: env.Flags) -> None:
        self.model, self.settings = origin.model, requested
        self.fused: dict[str, FusedConversion] = {}
        """By path: the model itself, or those inside it."""
        self.linear: linear.LinearConversion | None = None
        self.device = groups.local_device(requested, self.model.device)
        _check_device(self.model.device, self.device)
        precision = resolve_precision(requested, origin.dtype, self.device)
        self.dtype, self._own_dtype, self._precision = precision.dtype, origin.dtype, precision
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
        quantizing = Quantizing(origin, self.settings, precision, target)
        try:
            self.fused[""] = FusedConversion(origin, self.settings, precision, target, quantizing)
            self.settings = self.fused[""].settings
            return
        except UnsupportedModel as error:
            if origin.only_fused:
                raise
            reason = refuse_or_explain(error, self.settings)
        linear.check_whole(self.model)
        self._precision = precision = replace(precision, widened=layers.computes_in_fp32(precision, target))
        execution = InferenceConfig(**{name: getattr(self.settings, name) for name in Execution.model_fields})
        is_composite = self.model.config.model_type not in families.FAMILIES
        for path, inner in origin.inside(linear.known_inside(self.model) if is_composite else ()).items():
            try:
                self.fused[path] = FusedConversion(inner, execution, precision, target, quantizing)
            except UnsupportedModel as error:
                if inner.only_fused:
                    raise
                reason += f" In {path}: {str(error).rstrip('.')}."
        if self.settings.kv_dtype is not None and not self.fused:
            raise UnsupportedModel(f"{reason} Only a fused model has our cache: leave kv_dtype out.")
        self.linear = linear.LinearConversion(origin, reason, self.fused, self.settings, precision, target, quantizing)

    def install(self) -> None:
        model = self.model
        parts = [each.handles for each in (*self.fused.values(), self.linear) if each is not None]
        casting = Casting(model, self._own_dtype, self._precision, self.device)
        with self._plain_torch():
            if handles := {old: new for part in parts for old, new in part.items()}:
                install_handles(model, handles)
            casting.apply(model, buffers_keep_dtype=self.linear is None)
            model.eval()
            if parts:
                model.requires_grad_(False)
                _drop_training_hooks(model)
            for stack in self.fused.values():
                stack.install()
        if self._precision.widened:
            dtype_boundary.install(model, self.dtype, self.fused, casting.fp32_modules(model))
        install_tables(model)
        if self.linear is not None:
            setattr(model, linear.ATTRIBUTE, self.linear.tier)


def refuse_or_explain(error: UnsupportedModel, settings: InferenceConfig) -> str:
    """Why a model is not fused, unless the settings demand that it is."""
    reason = f"{str(error).rstrip('.')}."
    if not settings.allow_linear:
        raise error
    if settings.mp_size > 1:
        raise UnsupportedModel(f"{reason} Only a fused model can be split by mp_size: run this one with 1.") from error
    return reason


def _announcement(model: Any, tier: LinearTier) -> str:
    parts = [f"{len(tier.entries)} packed linear layers"] if tier.entries else []
    parts += [f"a fused {path}" for path in tier.fused]
    gain = " and ".join(parts) or f"no linear layer that packing in {tier.store.precision.weights.name} would speed up"
    return f"{type(model).__name__} keeps its stock forward, with {gain}. {tier.reason}"


def _check_device(own: torch.device, target: torch.device) -> None:
    if own.type == "meta":
        raise UnsupportedModel("The model has no values: it is on the meta device. Load it without offloading.")
    if target.type == "meta":
        raise ValueError("device='meta' holds no values, so no model can run there")
    if target != own:
        backend.check_present(target)


def _drop_training_hooks(model: torch.nn.Module) -> None:
    """Gradient checkpointing and PEFT leave hooks that change no value, but would send every call to the stock
    forward. `disable_input_require_grads` removes only the latest."""
    for hooks in (module._forward_hooks for module in model.modules()):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__qualname__", "").startswith("PreTrainedModel.enable_input_require_grads."):
                del hooks[key]


def resolve_precision(config: InferenceConfig, own: torch.dtype, device: torch.device) -> Precision:
    keeps_own = config.dtype is None or not config.dtype.is_floating_point
    if keeps_own and (own not in DTYPE_NAMES or not own.is_floating_point):
        raise UnsupportedModel(f"The model is {own}: pass dtype='fp32', 'fp16' or 'bf16'")
    return Precision.resolve(config.dtype, own, device, config.kv_dtype)
