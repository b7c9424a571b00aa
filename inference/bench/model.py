"""A model's speed and memory beside stock transformers and the limits of the hardware."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import terminal
from ..config import DTYPE_NAMES, InferenceConfig
from ..hf.checkpoint import MEMORY_ADVICE, Checkpoint, reset_generation_config
from ..runtime.target import Target
from . import footprint, limits, speed
from .stacks import Call
from .workloads import Workload

Timed = Workload | Call
Timings = dict[Timed, tuple[float, float]]


class ModelBench:
    """Benchmarks our engine and then stock transformers. One model is loaded at a time, to measure its memory alone."""

    def __init__(
        self, checkpoint: Checkpoint, config: InferenceConfig, workloads: list[Timed], repeats: int, with_stock: bool
    ) -> None:
        self._checkpoint, self._config, self._workloads, self._repeats = checkpoint, config, workloads, repeats
        self._target = Target.resolve(config)
        self._device = self._target.device
        self._dtype = config.dtype or checkpoint.native_dtype()
        self._quantization = None if config.dtype else checkpoint.quantization
        float_dtype = torch.float32 if self._device.type == "cpu" else torch.float16  # Stock has no int8 or int4.
        self._stock_dtype = (self._dtype if self._dtype.is_floating_point else float_dtype) if with_stock else None
        stock_config = config.model_copy(update={"dtype": self._stock_dtype, "mp_size": 1})
        for workload in workloads:
            decode_steps = max(workload.new_tokens - 1, 0)
            length = (
                max(workload.length, decode_steps + 1) if isinstance(workload, Call) else workload.length + decode_steps
            )
            checkpoint.check_request(config, workload.rows, length)
            if self._stock_dtype is not None:
                # Stock holds a layer's activations for the whole batch at once: about 16 times the hidden states.
                bytes_per_token = 16 * checkpoint.config.hidden_size * self._stock_dtype.itemsize
                activations = workload.rows * workload.length * bytes_per_token
                checkpoint.check_request(
                    stock_config, workload.rows, length, activations, f"--no-stock, {MEMORY_ADVICE}"
                )

    def measure(self) -> dict[str, Any]:
        """Return the report that `bench --json` prints."""
        report, ours = self._measure_ours()
        peak_rates = report["limits"]
        stock: Timings = {}
        if self._stock_dtype is not None:
            report["memory"]["stock"], stock = self._measure_stock()
            report["stock_dtype"] = DTYPE_NAMES[self._stock_dtype]
        report["workloads"] = rows = []
        for workload, (seconds, call_seconds) in ours.items():
            row = {
                "name": workload.name,
                "workload": workload.label,
                "ms": 1000 * seconds,
                "call_ms": 1000 * call_seconds,
            }
            row |= {"tokens_per_s": workload.tokens / seconds, **self._rates(workload, seconds, peak_rates)}
            if stock:
                stock_seconds, stock_call_seconds = stock[workload]
                row |= {"stock_tokens_per_s": workload.tokens / stock_seconds, "speedup": stock_seconds / seconds}
                row |= {"stock_call_ms": 1000 * stock_call_seconds, "call_speedup": stock_call_seconds / call_seconds}
            rows.append(row)
        step_seconds = {workload.name: seconds for workload, (seconds, _) in ours.items()}
        if "decode" in step_seconds and "sample" in step_seconds:
            report["sampling_over_greedy"] = step_seconds["decode"] / step_seconds["sample"]
        return report

    def _rates(self, workload: Timed, seconds: float, peak_rates: dict[str, float] | None) -> dict[str, float]:
        skeleton, ranks = self._checkpoint.skeleton, self._config.mp_size
        if isinstance(workload, Workload):
            flops = workload.flops(skeleton) / ranks
            rates = {"gb_per_s": self._streamed_bytes[workload] / seconds / 1e9, "gflop_per_s": flops / seconds / 1e9}
            return rates | (
                {"share_of_limit": max(rates[key] / peak_rates[key] for key in rates)} if peak_rates else {}
            )
        if not peak_rates or self._weight_size is None:
            return {}
        min_seconds = workload.min_seconds(
            skeleton, self._weight_size, 1e9 * peak_rates["gb_per_s"], 1e9 * peak_rates["gflop_per_s"]
        )
        return {"share_of_limit": min_seconds / ranks / seconds}

    def _measure_ours(self) -> tuple[dict[str, Any], Timings]:
        if self._target.name != "torch":
            self._target.kernels()  # Build now, so that compiling does not count as loading time.
        gauges = self._gauges()
        readings: dict[str, list[float]] = {name: [] for name in gauges}

        def read_gauges() -> None:
            for name, gauge in gauges.items():
                readings[name].append(gauge.read(2) / 1e9)

        before = footprint.in_use(self._device)
        start = time.perf_counter()
        engine = self._checkpoint.engine(self._config.model_copy(update=speed.TIMING_CONFIG))
        init_seconds = time.perf_counter() - start
        self._streamed_bytes = {
            workload: speed.streamed_bytes(engine, workload.screened)
            for workload in self._workloads
            if isinstance(workload, Workload)
        }
        self._weight_size = speed.weight_size(engine)
        memory, timings = self._run(engine, "ours", before, read_gauges)
        return {
            "model": self._checkpoint.name,
            "kind": self._checkpoint.kind,
            "engine": repr(engine),
            "dtype": self._quantization or DTYPE_NAMES[self._dtype],
            "threads": torch.get_num_threads(),
            "ranks": self._config.mp_size,
            "repeats": self._repeats,
            "init_seconds": init_seconds,
            "weight_bytes": speed.streamed_bytes(engine),
            "memory": {"ours": memory},
            "limits": {name: statistics.median(values) for name, values in readings.items()} or None,
        }, timings

    def _measure_stock(self) -> tuple[dict[str, float], Timings]:
        before = footprint.in_use(self._device)
        return self._run(self._checkpoint.load(self._stock_dtype).to(self._device), "stock", before)

    def _run(
        self, model: Any, label: str, before: int | None, before_round: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, float], Timings]:
        reset_generation_config(getattr(model, "module", model))
        # Memory-mapped weights count as resident only after they have been read.
        first_pass = Workload("touch", 1, 2, 0 if self._checkpoint.is_encoder else 2)
        (self._workloads[0] if isinstance(self._workloads[0], Call) else first_pass).time(model)
        memory_bytes = {"loaded_mb": footprint.in_use(self._device)}
        has_peak = footprint.reset_peak(self._device)
        # The workloads and gauges are interleaved, so that a drift in the machine's speed affects all alike. The
        # first round is a warm-up.
        samples: dict[Timed, list[tuple[float, float]]] = {workload: [] for workload in self._workloads}
        for workload in terminal.progress(self._workloads * (1 + self._repeats), label):
            if workload is self._workloads[0]:
                before_round()
            samples[workload].append(workload.time(model))
        memory_bytes["peak_mb"] = footprint.peak(self._device) if has_peak else None
        memory = {
            key: (size - before) / 1e6 for key, size in memory_bytes.items() if size is not None and before is not None
        }
        return memory, {
            workload: (
                statistics.median(seconds for seconds, _ in timed),
                statistics.median(call_seconds for _, call_seconds in timed),
            )
            for workload, (_, *timed) in samples.items()
        }

    def _gauges(self) -> dict[str, limits.Gauge]:
        """Return the hardware gauges. They run our kernels, so the torch fallback, which compiles nothing, has none."""
        if self._target.name == "torch":
            return {}
        dtype = torch.int8 if self._quantization else self._dtype  # A file's codes are multiplied as our own are.
        return {"gb_per_s": limits.bandwidth(self._device), "gflop_per_s": limits.arithmetic(self._device, dtype)}
