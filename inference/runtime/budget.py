"""The one memory check. It refuses a request that cannot fit.

Linux grants memory that it does not have, and kills the process later.
"""

import torch

from . import container

_ALWAYS_FITS = 64 << 20


def require(size: int, device: torch.device, what: str, advice: str = "a smaller batch or fewer tokens") -> None:
    """Only for host memory: an accelerator's allocator refuses by itself."""
    if size > _ALWAYS_FITS and device.type == "cpu" and size > (free := container.free_memory()):
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free: use {advice}"
        )
