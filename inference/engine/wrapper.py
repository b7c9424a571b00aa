"""`InferenceEngine`: the handle that `init_inference` returns."""

import inspect
import time
from typing import Any

import torch
from torch import nn

from .. import env
from ..config import DTYPE_NAMES, InferenceConfig
from ..runtime import backend
from .runner import Runner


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
        if self._module.device.type != "cpu":
            torch.accelerator.synchronize(self._module.device)
        return time.perf_counter()


class InferenceEngine(nn.Module):
    """Stands for the converted model, `module`: calls, `generate` and unknown attributes all reach it."""

    module: Any
    inference_config: InferenceConfig
    _runner: Runner | None
    _timer: _Timer

    def __init__(self, module: nn.Module, config: InferenceConfig, runner: Runner | None) -> None:
        super().__init__()
        self.add_module("module", module)
        timer = _Timer()
        methods = {name: _Timed(module, name, timer) for name in ("forward", "generate") if hasattr(module, name)}
        vars(self).update(methods, inference_config=config, training=module.training, _runner=runner, _timer=timer)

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
        if self._runner is None or len(self._ops_on_torch()) == len(env.OPS):
            return "torch"
        return str(backend.kind(self._runner.device))

    @property
    def mp_group(self) -> Any:
        return None if self._runner is None else self._runner.model.storage.ranks.group

    def profile_model_time(self, use_cuda_events: bool = True) -> None:
        """From now on, times every call and every `generate`. The argument is DeepSpeed's, and changes nothing."""
        self._timer.times = self._timer.times or []

    def model_times(self) -> list[float]:
        """The milliseconds of each call since the last reading."""
        if self._timer.times is None:
            raise RuntimeError("Call profile_model_time() before model_times()")
        times, self._timer.times = self._timer.times, []
        return times

    def destroy(self) -> None:
        """Frees the working memory. The weights go with the model."""
        if self._runner is not None:
            self._runner.release()

    def __repr__(self) -> str:
        parts = [type(self.module).__name__, f"backend={self.backend}", f"device={self.module.device}"]
        if self._runner is None:
            return f"InferenceEngine({', '.join(parts)}, {DTYPE_NAMES.get(self.module.dtype)}, stock modules)"
        storage = self._runner.model.storage
        parts.append(f"{DTYPE_NAMES[storage.format]} weights in {storage.nbytes:,} bytes")
        if storage.narrowed:
            parts.append("stored as bf16 where that is exact")
        if self.backend != "torch" and (names := self._ops_on_torch()):
            parts.append(f"on torch: {'/'.join(sorted(names))}")
        if storage.ranks.size > 1:
            parts.append(f"rank {storage.ranks.rank} of {storage.ranks.size}")
        return f"InferenceEngine({', '.join(parts)})"

    def _ops_on_torch(self) -> frozenset[str]:
        assert self._runner is not None
        op = self._runner.model.linear
        return op._flags.fallback if op.config.replace_with_kernel_inject else frozenset(env.OPS)
