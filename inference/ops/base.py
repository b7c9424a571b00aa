"""The base class of every op: its config, its target, and how it launches native kernels."""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..config import DTYPE_NAMES, InferenceConfig
from ..runtime import plan
from ..runtime.target import Target
from ..weights.formats import WeightFormat

_DEFAULTS = InferenceConfig()


class BaseOp(nn.Module):
    """An op with one torch reference and one native binding. The flags are read when it is constructed."""

    name: str = ""
    """The op's name in DS_KI_FALLBACK."""

    def __init__(self, config: InferenceConfig | None = None, *, _target: Target | None = None) -> None:
        """`_target` is for an engine, which resolves one target and passes it to all its ops."""
        super().__init__()
        if config is not None and not isinstance(config, InferenceConfig):
            raise TypeError(f"{type(self).__name__} takes an InferenceConfig, not {type(config).__name__}")
        self.config = config or _DEFAULTS
        self._target = _target or Target.resolve(self.config)
        self.fallback = self._target.on_torch(self.name)
        if self._target.flags.verbose:
            path = "its torch path" if self.fallback else "native kernels"
            print(f"fused-inference: {type(self).__name__} runs {path}", file=sys.stderr)

    def _backend(self, device: torch.device) -> str:
        """Return the op's backend on `device`: "torch", "cpu" or "cuda". Load and verify the kernels, or raise."""
        backend_name = self._target.backend_of(self.name, device)
        if backend_name == "cuda" and device not in self._target.kernels(device).trusted:
            from .verify import verdicts  # Imported late, because it imports the ops.

            verdicts.require(replace(self._target, device=device))
        return backend_name

    def _launch(
        self,
        kernel: str,
        kind: torch.dtype | WeightFormat,
        device: torch.device,
        work: int | None = None,
        /,
        **fields: Any,
    ) -> None:
        """Run or record the kernel `<kernel>_<kind>`. `fields` is its complete params struct, already checked."""
        suffix = kind.kernel if isinstance(kind, WeightFormat) else DTYPE_NAMES[kind]
        plan.submit_native(self._target.kernels(device), device, f"{kernel}_{suffix}", fields, work)
