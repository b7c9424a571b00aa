"""The native module for a device, built and loaded on first need."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import torch

from ..build import builder, cpu_recipe, cuda_fit, cuda_recipe, lookup
from ..env import Flags
from ..system import threads
from . import abi

# Below this many elements, waking the other threads costs more than they save.
_MIN_PARALLEL_WORK = 1 << 15
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Backend:
    module: ModuleType
    overlaps: bool = False
    """On CUDA, whether a kernel may start while the previous one is finishing (programmatic dependent launch)."""
    trusted: set[torch.device] = field(default_factory=set, compare=False)
    """The GPUs on which this module has passed the kernel check (ops/verify)."""

    def run(self, calls: Any, device: torch.device, work: int | None = None) -> None:
        """Run bound calls in order, on torch's threads or its current stream. `work` counts elements touched."""
        self.launch(calls.run, device, work)

    def launch(self, run: Callable[..., None], device: torch.device, work: int | None, *values: Any) -> None:
        """Call `run` with the device's thread count or stream, and the `values` of any fields that were left open."""
        if device == _HOST or device.type != "cuda":  # Reading the type takes longer than a small kernel.
            run(1 if work is not None and work < _MIN_PARALLEL_WORK else threads.count(), 0, *values)
        else:
            with torch.cuda.device(device):
                run(1 + self.overlaps, torch.cuda.current_stream(device).cuda_stream, *values)


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def describe(device: torch.device) -> str:
    """Describe a GPU's model, architecture and driver. The driver matters, since it compiles any PTX."""
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, driver for CUDA {cuda_fit.dotted(cuda_fit.driver().release)})"


def check_present(device: torch.device) -> None:
    if device.type == "cpu":
        return
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= present:
        raise ValueError(f"There is no device {device}: torch {torch.__version__} sees {present} of that type")


def indexed(device: torch.device) -> torch.device:
    """Return `device` with its index filled in, as tensors report it."""
    return torch.empty(0, device=device).device


def kind(device: torch.device) -> str | None:
    """Return which kernels serve the device: "cpu", "cuda" or None."""
    return device.type if device.type in ("cpu", "cuda") else None


def get(device: torch.device, flags: Flags) -> Backend:
    name = kind(device)
    if name is None:
        raise builder.BuildError(f"There are no kernels for the device {device.type!r}.")
    return load(name, flags)


@cache
def load(name: str, flags: Flags) -> Backend:
    if name == "cuda":
        module = lookup.load(cuda_recipe.recipe(flags), flags).module
    else:
        module = lookup.load(cpu_recipe.recipe(flags), flags, cpu_recipe.weaker_recipes(flags)).module
    abi.check(module)
    if flags.verbose:
        print(f"fused-inference: loaded {module.__file__}", file=sys.stderr)
    return Backend(module, flags.cuda_overlap)
