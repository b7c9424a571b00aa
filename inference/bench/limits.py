"""Measures the hardware's memory bandwidth and peak FLOP/s (its roofline), on the threads that run the kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import env
from ..config import DTYPE_NAMES
from ..runtime import backend, plan
from ..system import huge_pages, threads
from . import timer

_BUFFER_BYTES = 512 << 20  # Far more than any cache.


class Gauge:
    """A microbenchmark with several variants that each do `amount` of work.
    It holds their buffers, so a reading allocates nothing."""

    def __init__(self, amount: float, variants: list[Callable[[], object]], device: torch.device) -> None:
        self._amount, self._variants, self._device = amount, variants, device
        self.read(1)  # To warm up.

    def read(self, tries: int = 5) -> float:
        """Return the work per second in the fastest try of the fastest variant."""
        times = (device_seconds(variant, self._device) for variant in self._variants for _ in range(tries))
        return self._amount / min(times)


def device_seconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the mean time of `repeats` calls in a row, with the wait for the work that they queue on the device."""
    synchronize = torch.get_device_module(device).synchronize

    def run() -> None:
        for _ in range(repeats):
            call()
        synchronize(device)

    synchronize(device)
    return timer.seconds(run) / repeats


def bandwidth(device: torch.device) -> Gauge:
    """Return a gauge of bytes per second.
    A CPU reads in several access patterns; a GPU copies, and both its reads and its writes count."""
    data = huge_pages.empty((_BUFFER_BYTES,), torch.uint8, device).fill_(1)
    if device.type != "cpu":
        return Gauge(2 * _BUFFER_BYTES, [partial(torch.empty_like(data).copy_, data)], device)
    read = partial(_run, "read_fp32", data=data, bytes=_BUFFER_BYTES, sink=_sink())
    patterns = [(1, 0), (1, 4096), (2, 2048), (4, 0), (4, 1024), (8, 512)]
    return Gauge(_BUFFER_BYTES, [partial(read, streams=n, ahead=ahead) for n, ahead in patterns], device)


def arithmetic(device: torch.device, dtype: torch.dtype) -> Gauge:
    """Return a gauge of FLOP/s with the instructions used for this weight dtype. A multiply-add counts as two."""
    if device.type != "cpu":
        square = torch.ones(4096, 4096, dtype=dtype if dtype.is_floating_point else torch.float16, device=device)
        return Gauge(2 * 4096**3, [partial(torch.mm, square, square, out=torch.empty_like(square))], device)
    operations = torch.zeros(1, dtype=torch.int64)

    def multiply() -> None:
        _run(f"peak_{DTYPE_NAMES[dtype]}", rounds=4_000_000, sink=_sink(), operations=operations)

    multiply()
    return Gauge(int(operations) * threads.count(), [multiply], device)


def _sink() -> torch.Tensor:
    return torch.ones(threads.count(), dtype=torch.float32)


def _run(kernel: str, **fields: Any) -> None:
    plan.submit_native(backend.load("cpu", env.read()), torch.device("cpu"), kernel, fields, None)
