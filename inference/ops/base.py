"""What every op shares: its config, its choice of back end, and the way into native code."""

import sys
from typing import Any, ClassVar

import torch
from torch import nn

from .. import env
from ..config import DTYPE_NAMES, InferenceConfig
from ..runtime import backend, plan


class BaseOp(nn.Module):
    """An op with one torch reference and one native binding. The flags are read when it is constructed."""

    name: ClassVar[str] = ""
    """What DS_KI_FALLBACK calls the op."""

    def __init__(self, config: InferenceConfig | None = None) -> None:
        super().__init__()
        if config is not None and not isinstance(config, InferenceConfig):
            raise TypeError(f"{type(self).__name__} takes an InferenceConfig, not {type(config).__name__}")
        self.config = config or InferenceConfig()
        self._flags = env.read()
        everything = len(self._flags.fallback) == len(env.OPS) or not self.config.replace_with_kernel_inject
        self.fallback = everything or self.name in self._flags.fallback
        if self._flags.verbose:
            path = "its torch path" if self.fallback else "native kernels"
            print(f"fused-inference: {type(self).__name__} runs {path}", file=sys.stderr)

    def _backend(self, device: torch.device) -> str:
        """Where the op runs on this device: "torch", "cpu" or "cuda". Loads the kernels, or says why it cannot."""
        if self.fallback:
            return "torch"
        backend.get(device, self._flags)
        return str(backend.kind(device))

    def _launch(
        self, kernel: str, dtype: torch.dtype, device: torch.device, work: int | None = None, /, **fields: Any
    ) -> None:
        """Runs or records `<kernel>_<dtype>`. `fields` are all those of its params struct, already checked."""
        plan.submit_native(backend.get(device, self._flags), device, f"{kernel}_{DTYPE_NAMES[dtype]}", fields, work)
