"""Prometheus metrics, and the log line of each request. Neither holds any text of a request or its answer."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .models import Models

log = logging.getLogger("inference.serve")
_NAMESPACE = "fused_inference"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
CLIENT_LEFT = 499  # As in nginx.


@dataclass
class RequestRecord:
    route: str
    model: str = ""
    status: int = CLIENT_LEFT
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_seconds: float | None = None
    token_seconds: float | None = None
    """The mean time from one token of a choice to the next."""
    start: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start


class Metrics:
    def __init__(self, models: Models, queued: Callable[[], int], capacity: int) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        engines = models.engines
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("queue_used", "Places taken in the queue, by requests that run or wait", queued),
            ("queue_capacity", "Places in the queue", lambda: capacity),
            ("sequences_running", "Sequences that have KV cache", lambda: sum(e.load().running for e in engines)),
            ("sequences_waiting", "Sequences that wait for KV cache", lambda: sum(e.load().waiting for e in engines)),
            ("kv_cache_bytes", "KV cache of the running sequences", lambda: sum(e.load().kv_bytes for e in engines)),
            (
                "prefix_cache_bytes",
                "Size of the prefix cache",
                lambda: engines[0].runner.prefix_cache.nbytes if engines else 0,
            ),
        ]
        for name, description, read in gauges:
            Gauge(name, description, namespace=_NAMESPACE, registry=registry).set_function(read)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, ("model", *labels), _NAMESPACE, registry=registry)

        def histogram(name: str, description: str, *labels: str) -> Histogram:
            return Histogram(name, description, ("model", *labels), _NAMESPACE, registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Finished requests", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts and other inputs")
        self._cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that the prefix cache had")
        self._completion_tokens = counter("completion_tokens", "Generated tokens")
        self._duration = histogram("request_duration_seconds", "From a request's arrival to its end", "route")
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token")
        self._per_token = histogram("time_per_output_token_seconds", "Each request's mean time between tokens")

    def report(self, record: RequestRecord) -> None:
        """Count and log a request that has ended."""
        model, seconds = record.model, record.seconds
        self._requests.labels(model, record.route, record.status).inc()
        self._duration.labels(model, record.route).observe(seconds)
        line = f"{record.route} status={record.status} ms={1000 * seconds:.0f}"
        if model:
            self._prompt_tokens.labels(model).inc(record.prompt_tokens)
            self._cached_tokens.labels(model).inc(record.cached_tokens)
            self._completion_tokens.labels(model).inc(record.completion_tokens)
            line += f" model={model} prompt_tokens={record.prompt_tokens}"
            line += f" cached_tokens={record.cached_tokens} completion_tokens={record.completion_tokens}"
        if record.first_token_seconds is not None:
            self._first_token.labels(model).observe(record.first_token_seconds)
            line += f" first_token_ms={1000 * record.first_token_seconds:.0f}"
        if record.token_seconds is not None:
            self._per_token.labels(model).observe(record.token_seconds)
        log.info(line)
