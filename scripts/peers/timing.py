"""How a workload is timed. Every engine goes through this code."""

from time import perf_counter

import numpy as np

from .catalog import DECODE_STEPS, Workload
from .engines.base import Runner

ENOUGH_SECONDS = 1.2  # of timed runs, once there are two
LONG_SECONDS = 3.0  # a single run this long averages out the noise by itself
WARM_UP_STEPS = 2


def seconds(runner: Runner, workload: Workload, ids: np.ndarray, steps: int) -> float:
    """One run. Prefill is the time to the first token; decode is the time from it to the last, `steps` later."""
    start = perf_counter()
    if workload.kind == "encode":
        runner.encode(ids)
        return perf_counter() - start
    count = 1 + steps if workload.kind == "decode" else 1
    stamps: list[float] = []
    tokens = runner.generate(ids, count, lambda: stamps.append(perf_counter()))
    if tokens.shape != (workload.batch, count) or len(stamps) != count:
        raise RuntimeError(f"asked for {workload.batch} x {count} tokens, got {tokens.shape} in {len(stamps)} steps")
    return stamps[-1] - (stamps[0] if workload.kind == "decode" else start)


def measure(runner: Runner, workload: Workload, ids: np.ndarray) -> dict[str, float]:
    """The best of the runs that follow a warm-up, as a `value` in the workload's unit, and any `limit` likewise."""
    seconds(runner, workload, ids, WARM_UP_STEPS)
    times: list[float] = []
    while sum(times) < (ENOUGH_SECONDS if len(times) > 1 else LONG_SECONDS):
        times.append(seconds(runner, workload, ids, DECODE_STEPS))
    passes, tokens = (DECODE_STEPS, 1) if workload.kind == "decode" else (1, workload.length)
    figures = {"value": min(times) / passes, "limit": runner.least_seconds(workload)}
    return {
        name: each * 1000 if workload.unit == "ms" else workload.batch * tokens / each
        for name, each in figures.items()
        if each is not None
    }
