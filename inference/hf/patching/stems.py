"""Runs the torch modules that make embeddings of an image or a sound."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...families.family import Stem

_last: ContextVar[list[torch.Tensor] | None] = ContextVar("last_encoded", default=None)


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


@contextmanager
def remembering() -> Iterator[None]:
    """Around a `generate`. Whisper's encodes the same sound for its language, for silence and for each temperature."""
    token = _last.set([])
    try:
        yield
    finally:
        _last.reset(token)


def recall(given: Any) -> torch.Tensor | None:
    """The encoder's output, if this was its last input."""
    last = _last.get()
    return last[1] if last and isinstance(given, torch.Tensor) and torch.equal(last[0], given) else None


def remember(given: torch.Tensor, hidden: torch.Tensor) -> None:
    if (last := _last.get()) is not None:
        last[:] = given.clone(), hidden
