"""Runs a stem: the torch modules that turn an image or audio into embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...engine.runner import Runner
from ...families.family import Stem

_last_pass: ContextVar["EncoderOutputCache | None"] = ContextVar("last_encoded", default=None)


def embed(stem: Stem, body: Any, arguments: dict[str, Any], dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(value := arguments.get(stem.argument), torch.Tensor):
        raise TypeError(f"{stem.argument} must be a tensor, not {type(value).__name__}")
    with _Fp32Convolutions() if value.is_cpu and dtype != torch.float32 else nullcontext():
        return stem.embed(body, arguments)


class _Fp32Convolutions(TorchFunctionMode):
    """Runs convolutions in fp32. On most CPUs, torch's are many times slower in 16 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.conv1d, torch.conv2d):
            return func(*args, **(kwargs or {}))
        fp32_args = (arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args)
        return func(*fp32_args, **(kwargs or {})).to(args[1].dtype)


class EncoderOutputCache:
    """Caches one encoder's last input and output during a `generate`. Whisper encodes the same audio to detect its
    language, to detect silence, and for each temperature."""

    def __init__(self, encoder: Runner) -> None:
        self.encoder = encoder
        self._input: torch.Tensor | None = None
        self._output: torch.Tensor | None = None

    @contextmanager
    def kept(self) -> Iterator[None]:
        token = _last_pass.set(self)
        try:
            yield
        finally:
            _last_pass.reset(token)

    @staticmethod
    def of(encoder: Runner) -> "EncoderOutputCache | None":
        return last if (last := _last_pass.get()) is not None and last.encoder is encoder else None

    def output_for(self, features: Any) -> torch.Tensor | None:
        same = self._input is not None and isinstance(features, torch.Tensor) and torch.equal(self._input, features)
        return self._output if same else None

    def keep(self, features: torch.Tensor, output: torch.Tensor) -> None:
        self._input, self._output = features.clone(), output
