"""Where the ops run: on which device, and on our kernels or on torch. Nothing else decides that."""

from dataclasses import dataclass

import torch

from .. import env
from ..config import Execution
from . import backend


@dataclass(frozen=True)
class Target:
    """A device and the flags that choose its kernels. Public ops pass the `device` of their arguments instead."""

    device: torch.device
    flags: env.Flags

    @classmethod
    def resolve(cls, config: Execution, device: torch.device | None = None, flags: env.Flags | None = None) -> "Target":
        """Return the target for `config`, by default on its device and with the current environment's flags."""
        flags = flags or env.read()
        device = device or config.device or torch.device("cpu")
        return cls(device, flags if config.replace_with_kernel_inject else flags.without_kernels())

    @property
    def name(self) -> str:
        """Whose kernels run: "cpu", "cuda", or "torch" if none of ours do."""
        return "torch" if self.flags.no_kernels else backend.kind(self.device) or "torch"

    def on_torch(self, op: str) -> bool:
        return op in self.flags.fallback or self.flags.no_kernels

    def backend_of(self, op: str, device: torch.device | None = None) -> str:
        """Return where `op` runs: "torch", "cpu" or "cuda". Load the kernels if it needs them, or raise why not."""
        if self.on_torch(op):
            return "torch"
        self.kernels(device)
        return str(backend.kind(device or self.device))

    def kernels(self, device: torch.device | None = None) -> backend.Backend:
        return backend.get(device or self.device, self.flags)
