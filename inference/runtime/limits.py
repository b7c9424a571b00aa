"""What the hardware can do, measured now: the best of several tries, on torch's threads."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import env
from ..config import DTYPE_NAMES
from . import backend, memory, plan

_BYTES = 512 << 20  # Far more than any cache.


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second. On the CPU it is the best of several access patterns; on a GPU, a copy's reads and writes."""
    data = memory.empty((_BYTES,), torch.uint8, device).fill_(1)
    if device.type != "cpu":
        return 2 * _BYTES / _best_seconds(partial(torch.empty_like(data).copy_, data), device)
    read = partial(_run, "read_fp32", data=data, bytes=_BYTES, sink=_sink())
    patterns = [(1, 0), (1, 4096), (2, 2048), (4, 0), (4, 1024), (8, 512)]
    return _BYTES / min(_best_seconds(partial(read, streams=n, ahead=ahead), device) for n, ahead in patterns)


def peak_arithmetic(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, a multiply-add being two, with the instructions that serve this weight format."""
    if device.type != "cpu":
        square = torch.ones(4096, 4096, dtype=dtype if dtype.is_floating_point else torch.float16, device=device)
        return 2 * 4096**3 / _best_seconds(partial(torch.mm, square, square), device)
    operations = torch.zeros(1, dtype=torch.int64)
    kernel = f"peak_{DTYPE_NAMES[dtype]}"
    seconds = _best_seconds(lambda: _run(kernel, rounds=4_000_000, sink=_sink(), operations=operations), device)
    return int(operations) * torch.get_num_threads() / seconds


def _sink() -> torch.Tensor:
    return torch.ones(torch.get_num_threads(), dtype=torch.float32)


def _run(kernel: str, **fields: Any) -> None:
    plan.submit_native(backend.load("cpu", env.read()), torch.device("cpu"), kernel, fields, None)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])
