"""What every op shares: its config, its target, and the way into native code."""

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
    """What DS_KI_FALLBACK calls the op."""

    def __init__(self, config: InferenceConfig | None = None, *, _target: Target | None = None) -> None:
        """An engine gives all its ops the one `_target` that it has resolved."""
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
        """Where the op runs on this device: "torch", "cpu" or "cuda". Loads and checks the kernels, or says why not."""
        where = self._target.backend_of(self.name, device)
        if where == "cuda" and device not in self._target.kernels(device).trusted:
            from .verify import verdicts  # It calls the ops.

            verdicts.require(replace(self._target, device=device))
        return where

    def _launch(
        self,
        kernel: str,
        kind: torch.dtype | WeightFormat,
        device: torch.device,
        work: int | None = None,
        /,
        **fields: Any,
    ) -> None:
        """Runs or records `<kernel>_<kind>`. `fields` are all those of its params struct, already checked."""
        suffix = kind.kernel if isinstance(kind, WeightFormat) else DTYPE_NAMES[kind]
        plan.submit_native(self._target.kernels(device), device, f"{kernel}_{suffix}", fields, work)
