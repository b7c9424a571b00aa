"""The timer of every benchmark. It needs only the standard library, as other engines' environments import it too."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")


class Seconds(float):
    """What a call returns when only a part of it counts, such as the time from one token to the next."""


def now() -> float:
    return perf_counter()


def seconds(call: Callable[[], object]) -> float:
    """Return how long the call takes, or the `Seconds` that it returns."""
    start = now()
    result = call()
    return float(result) if isinstance(result, Seconds) else now() - start


def median_seconds(call: Callable[[], object], duration: float) -> float:
    """Repeat the call until `duration` seconds have passed, and return its median time."""
    end = now() + duration
    times = [seconds(call)]
    while now() < end:
        times.append(seconds(call))
    return statistics.median(times)


def interleave(
    runs: Mapping[Key, Callable[[], Result]],
    rounds: int,
    warm_up: bool = True,
    progress: Callable[[Sequence[Key]], Iterable[Key]] = iter,
) -> dict[Key, list[Result]]:
    """Return each run's results in `rounds` rounds, after one that warms up.
    The runs take turns, so that a drift in the machine's speed affects them all alike."""
    results: dict[Key, list[Result]] = {key: [] for key in runs}
    for key in progress(list(runs) * (warm_up + rounds)):
        results[key].append(runs[key]())
    return {key: values[warm_up:] for key, values in results.items()}


def medians(results: Mapping[Key, Sequence[float]]) -> dict[Key, float]:
    return {key: statistics.median(values) for key, values in results.items()}


def speedup(times: Sequence[float], baseline: Sequence[float]) -> float:
    """Return the median of the rounds' ratios, which is steadier than the ratio of the medians."""
    return statistics.median(theirs / ours for ours, theirs in zip(times, baseline, strict=True))
