"""`InferenceEngine`: the handle that `init_inference` returns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import env
from ..config import DTYPE_NAMES, InferenceConfig
from ..runtime import backend
from .runner import Runner


class InferenceEngine(nn.Module):
    """Stands for the converted model, `module`: calls, `generate` and unknown attributes all reach it."""

    def __init__(self, module: nn.Module, config: InferenceConfig, runner: Runner | None) -> None:
        super().__init__()
        self.module: Any = module
        self.inference_config = config
        self.training = module.training
        self._runner = runner
        self._times: list[float] | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._timed():
            return self.module(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._timed():
            return self.module.generate(*args, **kwargs)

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
        self._times = self._times or []

    def model_times(self) -> list[float]:
        """The milliseconds of each call since the last reading."""
        if self._times is None:
            raise RuntimeError("Call profile_model_time() before model_times()")
        times, self._times = self._times, []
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

    @contextmanager
    def _timed(self) -> Iterator[None]:
        if self._times is None:
            yield
            return
        start = self._clock()
        yield
        self._times.append(1000 * (self._clock() - start))

    def _clock(self) -> float:
        if self.module.device.type != "cpu":
            torch.accelerator.synchronize(self.module.device)
        return time.perf_counter()
