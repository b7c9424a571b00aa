"""Gives back memory that the process holds and no longer needs: freed heap, and pages of a mapped checkpoint."""

import ctypes
import mmap
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

_libc = ctypes.CDLL(None)
_KEPT_BYTES = 8 << 20
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# Private mappings only: a shared one may be a driver's, whose pages would not come back.
_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) ...p \S+ \S+ (\d+).*\n((?:\w+:.*\n)+)", re.MULTILINE)
_WRITTEN = re.compile(r"^(Anonymous|Swap|Private_Hugetlb): +[1-9]", re.MULTILINE)


def trim_heap() -> None:
    """Return freed heap to the OS. glibc otherwise keeps the memory that the original weights were in."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


class MappedPages:
    """Unmaps the pages of a memory-mapped checkpoint as they are read, to keep the resident size low.

    transformers leaves weights in their mapped safetensors files, and a page that is read then stays in the process. An
    unmapped page's values stay in the file, and a later read maps them again.

    All other memory is left alone, as is any mapping that has been written to: those values exist nowhere else.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        plain = (
            tensor for tensor in tensors if tensor.is_cpu and type(tensor) in _PLAIN_TYPES and tensor.is_contiguous()
        )
        spans = _merge_spans(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in plain)
        self._spans, self._unreleased = [], 0
        for mapping in _unwritten_file_mappings() if sum(map(len, spans)) > _KEPT_BYTES else ():
            for span in spans:
                start, stop = max(span.start, mapping.start), min(span.stop, mapping.stop)
                if whole_pages := range(start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE):
                    self._spans.append(whole_pages)

    def reading(self, nbytes: int) -> None:
        """Count `nbytes` that are about to be read, and release the pages once enough have accumulated."""
        self._unreleased += nbytes
        if self._unreleased > _KEPT_BYTES:
            self.release()
            self._unreleased = nbytes

    def release(self) -> None:
        for span in self._spans:
            _libc.madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)), mmap.MADV_DONTNEED)


def _merge_spans(spans: Iterable[range]) -> list[range]:
    result: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if result and span.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, span.stop))
        else:
            result.append(span)
    return result


def _unwritten_file_mappings() -> list[range]:
    """Return the address ranges of the private file mappings that have not been written to.

    The list is empty unless /proc reports a page that we write as a probe, since sandboxes emulate it unevenly.
    """
    with suppress(OSError), open(__file__, "rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as probe:
        probe[0] = 0
        address = ctypes.addressof(ctypes.c_char.from_buffer(probe))
        found = _MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace"))
        files = {range(int(a, 16), int(b, 16)): _WRITTEN.search(counts) for a, b, inode, counts in found if int(inode)}
        if any(address in mapping and written for mapping, written in files.items()):
            return [mapping for mapping, written in files.items() if not written]
    return []
