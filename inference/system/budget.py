"""The one memory check. It refuses a request that cannot fit.

Linux grants memory that it does not have, and kills the process later.
"""

import math

import torch

from . import container

_ALWAYS_FITS = 64 << 20
_ADVICE = "a smaller batch or fewer tokens"


def require(size: int, device: torch.device, what: str, advice: str = _ADVICE) -> None:
    """Raise `MemoryError` if `size` bytes of host memory are not free. An accelerator's allocator raises by itself."""
    if size > _ALWAYS_FITS and device.type == "cpu" and size > (free := container.free_memory()):
        raise refusal(size, free, what, advice)


def available(wanted: int, device: torch.device) -> float:
    """Return the free bytes, for a caller that can wait. For a small `wanted`, skip the lookup and return infinity."""
    if wanted <= _ALWAYS_FITS or device.type not in ("cpu", "cuda"):
        return math.inf
    if device.type == "cpu":
        return container.free_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def refusal(size: int, free: float, what: str, advice: str = _ADVICE) -> MemoryError:
    return MemoryError(
        f"{what} would take {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free: use {advice}"
    )
