"""Runs the torch modules that make embeddings of an image or a sound."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...engine.runner import Runner
from ...families.family import Stem

_last: ContextVar["LastPass | None"] = ContextVar("last_encoded", default=None)


def embed(stem: Stem, body: Any, given: dict[str, Any], dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(value := given.get(stem.argument), torch.Tensor):
        raise TypeError(f"{stem.argument} must be a tensor, not {type(value).__name__}")
    with _WideConvolutions() if value.is_cpu and dtype != torch.float32 else nullcontext():
        return stem.embed(body, given)


class _WideConvolutions(TorchFunctionMode):
    """On most CPUs, torch's are many times slower in 16 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.conv1d, torch.conv2d):
            return func(*args, **(kwargs or {}))
        wide = (each.float() if isinstance(each, torch.Tensor) else each for each in args)
        return func(*wide, **(kwargs or {})).to(args[1].dtype)


class LastPass:
    """Of one encoder, during a `generate`. Whisper's encodes the same sound for its language, for silence and for each
    temperature."""

    def __init__(self, encoder: Runner) -> None:
        self.encoder = encoder
        self._input: torch.Tensor | None = None
        self._output: torch.Tensor | None = None

    @contextmanager
    def kept(self) -> Iterator[None]:
        token = _last.set(self)
        try:
            yield
        finally:
            _last.reset(token)

    @staticmethod
    def of(encoder: Runner) -> "LastPass | None":
        return last if (last := _last.get()) is not None and last.encoder is encoder else None

    def output_for(self, given: Any) -> torch.Tensor | None:
        same = self._input is not None and isinstance(given, torch.Tensor) and torch.equal(self._input, given)
        return self._output if same else None

    def keep(self, given: torch.Tensor, output: torch.Tensor) -> None:
        self._input, self._output = given.clone(), output
