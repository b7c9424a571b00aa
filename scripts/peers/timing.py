"""How a workload is timed. Every engine goes through this code."""

from statistics import median
from time import perf_counter
from weakref import WeakKeyDictionary

import numpy as np

from .catalog import DECODE_STEPS, OUTPUT_TOKENS, Workload
from .engines.base import Runner

MIN_TIMED_SECONDS = 0.6  # of timed runs in one round
WARM_UP_STEPS, WARM_UP_TOKENS = 2, 512
Run = dict[str, float]
"""The seconds of one forward pass, by the kind of workload."""
_long_runs: WeakKeyDictionary[Runner, Run] = WeakKeyDictionary()


def run(runner: Runner, ids: np.ndarray, kind: str, steps: int, beams: int = 1) -> Run:
    """Time one run. Prefill is the time to the first token; decode is the mean time of the `steps` steps after it."""
    start = perf_counter()
    if kind == "encode":
        runner.encode(ids)
        return {kind: perf_counter() - start}
    if kind == "call":
        if len(generated := runner.generate_seq2seq(ids, beams, fixed_length=True)) != OUTPUT_TOKENS:
            raise RuntimeError(f"asked for {OUTPUT_TOKENS} tokens, got {len(generated)}")
        return {kind: perf_counter() - start}
    count = 1 + steps if kind == "decode" else 1
    stamps: list[float] = []
    tokens = runner.generate(ids, count, lambda: stamps.append(perf_counter()))
    if tokens.shape != (len(ids), count) or len(stamps) != count:
        raise RuntimeError(f"asked for {len(ids)} x {count} tokens, got {tokens.shape} in {len(stamps)} steps")
    return {"prefill": stamps[0] - start, "decode": (stamps[-1] - stamps[0]) / steps}


def seconds(runner: Runner, workload: Workload, ids: np.ndarray) -> float:
    """Return the median time of the runs after a warm-up. One long-context run serves both prefill and decode."""
    if workload.is_long:
        if runner not in _long_runs:
            run(runner, ids[:, :WARM_UP_TOKENS], "decode", WARM_UP_STEPS)
            _long_runs[runner] = run(runner, ids, "decode", DECODE_STEPS)
        return _long_runs[runner][workload.kind]
    run(runner, ids, workload.kind, WARM_UP_STEPS, workload.batch)
    times, start = [], perf_counter()
    while perf_counter() - start < MIN_TIMED_SECONDS:
        times.append(run(runner, ids, workload.kind, DECODE_STEPS, workload.batch)[workload.kind])
    return median(times)


def measure(runner: Runner, workload: Workload, ids: np.ndarray) -> dict[str, float]:
    """Return the measured `value` and, if the engine gives one, the hardware's `limit`, in the workload's unit."""
    tokens = workload.batch * (1 if workload.kind == "decode" else workload.length)
    figures = {"value": seconds(runner, workload, ids), "limit": runner.min_seconds(workload)}
    return {
        name: duration * 1000 if workload.unit == "ms" else tokens / duration
        for name, duration in figures.items()
        if duration
    }
