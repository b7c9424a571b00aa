"""Host memory on huge pages. Without them, every 4 KB costs a streaming read a TLB miss, and a new output a fault."""

import ctypes
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20
_libc = ctypes.CDLL(None)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return on_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Ask Linux to back a contiguous tensor with huge pages. Its pages must not have been touched yet."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)  # Only advice: a refusal changes nothing.
    return tensor


@contextmanager
def file_writer(path: Path) -> Iterator[Callable[[bytes | memoryview], None]]:
    """Yield a function that appends to a new file. Linux caches a file in huge pages only if writes cover them."""
    pending = bytearray()

    def append(data: bytes | memoryview) -> None:
        pending.extend(data)
        whole = len(pending) - len(pending) % _HUGE_PAGE
        file.write(memoryview(pending)[:whole])
        del pending[:whole]

    with path.open("wb") as file:
        yield append
        file.write(pending)


def cache_file(path: Path) -> None:
    """Bring a file into the page cache in huge pages, which its mappings then get. Call this before any other read:
    one small page in the cache rules out the huge page around it. A failure is left for that read to report."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    with suppress(OSError, ValueError), path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        pages.madvise(mmap.MADV_HUGEPAGE)
        for start in range(0, len(pages), _HUGE_PAGE):
            _ = pages[start]
            pages.madvise(mmap.MADV_DONTNEED, start, _HUGE_PAGE)  # Unmaps the page, which stays in the cache.


class Slabs:
    """Carves tensors from large host blocks, so that matrices smaller than a huge page lie on one too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return an uninitialized tensor. Its byte size must be a multiple of 64, which keeps every tensor aligned."""
        size = math.prod(shape) * dtype.itemsize
        if size >= _SLAB:
            return empty(shape, dtype, self._free.device)
        if size > len(self._free):
            self._free = empty((_SLAB,), torch.uint8, self._free.device)
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype).view(shape)
