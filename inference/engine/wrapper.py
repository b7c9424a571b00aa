"""`InferenceEngine`: the handle that `init_inference` returns."""

import inspect
import os
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from ..config import DTYPE_NAMES, Batches, Execution, InferenceConfig
from ..runtime.target import Target
from ..weights.groupwise import GROUPWISE
from ..weights.store import WeightStore
from ..weights.summary import format_lines
from .linear_tier import LinearTier
from .runner import Runner

SaveFn = Callable[[Any, str | os.PathLike[str]], None]
FindChangeFn = Callable[[Any], str | None]


class _Timer:
    times: list[float] | None = None


class _Timed:
    """A timed method of the model. It keeps the signature, which libraries read to choose what to pass."""

    def __init__(self, module: Any, method: str, timer: _Timer) -> None:
        self._module, self.__name__, self._timer = module, method, timer

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(self._module, self.__name__))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self._module if self.__name__ == "forward" else getattr(self._module, self.__name__)
        if self._timer.times is None:
            return method(*args, **kwargs)
        start = self._clock()
        result = method(*args, **kwargs)
        self._timer.times.append(1000 * (self._clock() - start))
        return result

    def _clock(self) -> float:
        if (device := _first_parameter(self._module).device).type != "cpu":
            # A device-wide sync would break another thread's CUDA graph capture.
            torch.accelerator.current_stream(device).synchronize()
        return time.perf_counter()


def _first_parameter(module: Any) -> torch.Tensor:
    # Anything that is not a module is a pipeline.
    return next((module if isinstance(module, nn.Module) else module.model).parameters())


class InferenceEngine(nn.Module):
    """A proxy for the converted model, `module`: calls, `generate` and unknown attributes are all forwarded to it."""

    module: Any
    inference_config: InferenceConfig
    _runners: tuple[Runner, ...]
    _timer: _Timer
    _linear: tuple[LinearTier, ...] = ()
    _towers: tuple[str, ...] = ()
    _save: SaveFn | None = None
    _change: FindChangeFn | None = None

    def __init__(
        self,
        module: Any,
        config: InferenceConfig,
        *runners: Runner | None,
        linear: Sequence[LinearTier] = (),
        towers: Sequence[str] = (),
        save: SaveFn | None = None,
        change: FindChangeFn | None = None,
    ) -> None:
        """Take one runner per fused stack in `module`, and one `linear` item per model that is not fused. `towers` says
        how each of a multimodal model's towers runs. `save` writes `module` as a packed folder. `change`
        describes any change that now keeps a stack from running fused."""
        super().__init__()
        self.module = module
        timer = _Timer()
        methods = {name: _Timed(module, name, timer) for name in ("forward", "generate") if hasattr(module, name)}
        vars(self).update(methods, inference_config=config, _runners=tuple(filter(None, runners)), _timer=timer)
        vars(self).update(_linear=tuple(linear), _towers=tuple(towers), _save=save, _change=change)
        if linear and linear[0].store.precision.widened and hasattr(module, "dtype"):
            vars(self).update(dtype=linear[0].store.precision.dtype)  # The outputs' dtype; the model reports fp32.
        self.training = getattr(module, "training", False)
        if type(self) is InferenceEngine:
            self.__class__ = _engine_class(module.__class__)

    @property
    def _runner(self) -> Runner | None:
        return self._runners[0] if self._runners else None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in ("module", "_modules") or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Forward assignments such as `engine.generation_config = ...` to the model, which is what reads them."""
        if name in vars(self) or name == "module" or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    @property
    def backend(self) -> str:
        """The kernels that run the model: "cpu", "cuda", or "torch" if none of ours do."""
        return next((target.name for _, target in self._packed), "torch")

    @property
    def coverage(self) -> str:
        """The model's tier: "fused" if the blocks run as our plans, "linear" if the stock forward runs on our packed
        linear layers, and "stock" if the kernels are switched off. A model whose parts differ is "linear", except
        that a multimodal one is "fused" if all that text reaches is."""
        return "stock" if not self._packed else "linear" if self._why_not_fused() else "fused"

    @property
    def _packed(self) -> list[tuple[WeightStore, Target]]:
        parts = [
            (runner.model.store, runner.model.target) for runner in self._runners if runner.model.store.parent is None
        ]
        return parts + [(tier.store, tier.target) for tier in self._linear]

    def _why_not_fused(self) -> str | None:
        if self._linear:
            return " ".join(dict.fromkeys(tier.reason for tier in self._linear))
        change = self._change and self._change(self.module)
        return change and f"It has {change}."

    @property
    def mp_group(self) -> Any:
        return None if self._runner is None else self._runner.ranks.group

    def profile_model_time(self, use_cuda_events: bool = True) -> None:
        """Time every later call and `generate`. The argument is for DeepSpeed compatibility, and has no effect."""
        self._timer.times = self._timer.times or []

    def model_times(self) -> list[float]:
        """Return the duration in milliseconds of each call since the last `model_times()`."""
        if self._timer.times is None:
            raise RuntimeError("Call profile_model_time() before model_times()")
        times, self._timer.times = self._timer.times, []
        return times

    def save_packed(self, folder: str | os.PathLike[str]) -> None:
        """Write the packed weights and the configs atomically. `from_pretrained` maps them into memory."""
        if self._save is None:
            raise ValueError("Only an engine from init_inference or from_pretrained can be saved")
        self._save(self.module, folder)

    def destroy(self) -> None:
        """Free the working memory. The weights are freed with the model."""
        for runner in self._runners:
            runner.release()

    def __repr__(self) -> str:
        weight = _first_parameter(self.module)
        parts = [type(self.module).__name__, f"backend={self.backend}", f"device={weight.device}"]
        reason = f", not fused: {why}" if (why := self._why_not_fused()) else ""
        if not self._packed:
            return f"InferenceEngine({', '.join(parts)}, {DTYPE_NAMES.get(weight.dtype)}, stock modules{reason})"
        stores, (store, target) = [part for part, _ in self._packed], self._packed[0]
        on_torch = target.flags.fallback
        parts.append(f"{store.precision.weights.name} weights in {sum(part.nbytes for part in stores):,} bytes")
        if any(part.narrowed for part in stores):
            parts.append("stored as bf16 where that is exact")
        if any(runner.draft_model for runner in self._runners):
            parts.append("drafts with a draft model")
        elif any(runner.mtp for runner in self._runners):
            parts.append("drafts with its MTP head")
        if self.backend != "torch" and on_torch:
            parts.append(f"on torch: {'/'.join(sorted(on_torch))}")
        if store.ranks.size > 1:
            parts.append(f"rank {store.ranks.rank} of {store.ranks.size}")
        parts += self._towers
        if reason:
            parts += ["coverage=linear", *(f"{path} is fused" for tier in self._linear for path in tier.fused)]
        formats = format_lines(stores) if store.precision.weights is GROUPWISE else []
        return "\n  ".join([f"InferenceEngine({', '.join(parts)}{reason})", *formats])


def without_calibration_batches(config: Execution) -> Execution:
    """Return `config` without its calibration batches, which would otherwise be included in every pickle."""
    return config.model_copy(update={"calibrate": True}) if isinstance(config.calibrate, Batches) else config


@cache
def _engine_class(model_class: Any) -> type[InferenceEngine]:
    """Build an engine subclass that mirrors `model_class`. Some libraries inspect the class, not the instance:
    `Trainer` finds the label names from the class's name and its `forward`."""

    def forward(self: InferenceEngine, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def reduce(self: InferenceEngine, protocol: int) -> Any:
        return (
            _blank_engine,
            (model_class,),
            self.__getstate__() | {"inference_config": without_calibration_batches(self.inference_config)},
        )

    def delegate(name: str) -> Any:
        return lambda self, *args: getattr(self.module, name)(*args)

    forward.__signature__ = inspect.signature(model_class.forward)  # type: ignore[attr-defined]
    members = {name: delegate(name) for name in ("__getitem__", "__iter__", "__len__") if hasattr(model_class, name)}
    members |= {"forward": forward, "__reduce_ex__": reduce, "__bool__": lambda self: True}
    return type(f"InferenceEngine[{model_class.__name__}]", (InferenceEngine,), members)


def _blank_engine(model_class: Any) -> InferenceEngine:
    return object.__new__(_engine_class(model_class))
