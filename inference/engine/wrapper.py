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
from ..weights.store import WeightStore
from .linear_tier import LinearTier
from .runner import Runner

Save = Callable[[Any, str | os.PathLike[str]], None]
Change = Callable[[Any], str | None]


class _Timer:
    times: list[float] | None = None


class _Timed:
    """A method of the model, with its signature, which libraries read to choose what to pass."""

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
        if (device := _a_weight(self._module).device).type != "cpu":
            torch.accelerator.current_stream(device).synchronize()  # Waiting for all would break a thread's capture.
        return time.perf_counter()


def _a_weight(module: Any) -> torch.Tensor:
    return next((module if isinstance(module, nn.Module) else module.model).parameters())  # Or it is a pipeline.


class InferenceEngine(nn.Module):
    """Stands for the converted model, `module`: calls, `generate` and unknown attributes all reach it."""

    module: Any
    inference_config: InferenceConfig
    _runners: tuple[Runner, ...]
    _timer: _Timer
    _linear: tuple[LinearTier, ...] = ()
    _save: Save | None = None
    _change: Change | None = None

    def __init__(
        self,
        module: Any,
        config: InferenceConfig,
        *runners: Runner | None,
        linear: Sequence[LinearTier] = (),
        save: Save | None = None,
        change: Change | None = None,
    ) -> None:
        """There is a runner for each fused stack in `module`, and one of `linear` for each model that is not fused.
        `save` writes `module` as a packed folder, and `change` says what now keeps a stack of it from running fused."""
        super().__init__()
        self.module = module
        timer = _Timer()
        methods = {name: _Timed(module, name, timer) for name in ("forward", "generate") if hasattr(module, name)}
        vars(self).update(methods, inference_config=config, _runners=tuple(filter(None, runners)), _timer=timer)
        vars(self).update(_linear=tuple(linear), _save=save, _change=change)
        if linear and linear[0].store.precision.widened and hasattr(module, "dtype"):
            vars(self).update(dtype=linear[0].store.precision.dtype)  # The outputs' dtype. The model's says fp32.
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
        """`engine.generation_config = ...` must reach the model, which is what reads it."""
        if name in vars(self) or name == "module" or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    @property
    def backend(self) -> str:
        """Whose kernels run the model: "cpu", "cuda", or "torch" if none of ours do."""
        return next((target.name for _, target in self._packed), "torch")

    @property
    def coverage(self) -> str:
        """It is "fused" if the blocks run as our plans, "linear" if the stock forward runs on our packed linear
        layers, and "stock" if the kernels are switched off. Where the parts differ, it is "linear"."""
        return "stock" if not self._packed else "linear" if self._why_not_fused() else "fused"

    @property
    def _packed(self) -> list[tuple[WeightStore, Target]]:
        parts = [(each.model.store, each.model.target) for each in self._runners if each.model.store.whole is None]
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
        """From now on, times every call and every `generate`. The argument is DeepSpeed's, and changes nothing."""
        self._timer.times = self._timer.times or []

    def model_times(self) -> list[float]:
        """The milliseconds of each call since the last reading."""
        if self._timer.times is None:
            raise RuntimeError("Call profile_model_time() before model_times()")
        times, self._timer.times = self._timer.times, []
        return times

    def save_packed(self, folder: str | os.PathLike[str]) -> None:
        """Writes the packed weights and the configs, whole or not at all. `from_pretrained` maps them into memory."""
        if self._save is None:
            raise ValueError("Only an engine from init_inference or from_pretrained can be saved")
        self._save(self.module, folder)

    def destroy(self) -> None:
        """Frees the working memory. The weights go with the model."""
        for runner in self._runners:
            runner.release()

    def __repr__(self) -> str:
        weight = _a_weight(self.module)
        parts = [type(self.module).__name__, f"backend={self.backend}", f"device={weight.device}"]
        reason = f", not fused: {why}" if (why := self._why_not_fused()) else ""
        if not self._packed:
            return f"InferenceEngine({', '.join(parts)}, {DTYPE_NAMES.get(weight.dtype)}, stock modules{reason})"
        stores, (store, target) = [each for each, _ in self._packed], self._packed[0]
        on_torch = target.flags.fallback
        parts.append(f"{store.precision.weights.name} weights in {sum(each.nbytes for each in stores):,} bytes")
        if any(each.narrowed for each in stores):
            parts.append("stored as bf16 where that is exact")
        if self.backend != "torch" and on_torch:
            parts.append(f"on torch: {'/'.join(sorted(on_torch))}")
        if store.ranks.size > 1:
            parts.append(f"rank {store.ranks.rank} of {store.ranks.size}")
        if reason:
            parts += ["coverage=linear", *(f"{path} is fused" for tier in self._linear for path in tier.fused)]
        return f"InferenceEngine({', '.join(parts)}{reason})"


def for_a_copy(config: Execution) -> Execution:
    """Without the batches that the model was calibrated on, which would go along in every pickle."""
    return config.model_copy(update={"calibrate": True}) if isinstance(config.calibrate, Batches) else config


@cache
def _engine_class(kind: Any) -> type[InferenceEngine]:
    """Some things are asked of a class, not of an instance: `Trainer` finds the labels by its name and its forward."""

    def forward(self: InferenceEngine, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def reduce(self: InferenceEngine, protocol: int) -> Any:
        return _blank_engine, (kind,), self.__getstate__() | {"inference_config": for_a_copy(self.inference_config)}

    def passed_on(name: str) -> Any:
        return lambda self, *args: getattr(self.module, name)(*args)

    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    members = {name: passed_on(name) for name in ("__getitem__", "__iter__", "__len__") if hasattr(kind, name)}
    members |= {"forward": forward, "__reduce_ex__": reduce, "__bool__": lambda self: True}
    return type(f"InferenceEngine[{kind.__name__}]", (InferenceEngine,), members)


def _blank_engine(kind: Any) -> InferenceEngine:
    return object.__new__(_engine_class(kind))
