"""A model's speed and memory beside stock transformers and the limits of the hardware."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import terminal
from ..config import DTYPE_NAMES, InferenceConfig
from ..hf.checkpoint import MEMORY_ADVICE, Checkpoint, reset_generation_config
from ..runtime.target import Target
from . import footprint, limits, speed, timer
from .stacks import Call
from .workloads import Workload

Timed = Workload | Call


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
        report = self._measure_ours()
        rows = report["workloads"]
        if self._stock_dtype is not None:
            before = footprint.in_use(self._device)
            stock = self._checkpoint.load(self._stock_dtype).to(self._device)
            report["memory"]["stock"], times = self._run(stock, "stock", before, {})
            report["stock_dtype"] = DTYPE_NAMES[self._stock_dtype]
            for workload, row in zip(self._workloads, rows, strict=True):
                seconds, call_seconds = times[workload]
                row |= {"stock_tokens_per_s": workload.tokens / seconds, "speedup": 1000 * seconds / row["ms"]}
                row |= {"stock_call_ms": 1000 * call_seconds, "call_speedup": 1000 * call_seconds / row["call_ms"]}
        step_ms = {row["name"]: row["ms"] for row in rows}
        if "decode" in step_ms and "sample" in step_ms:
            report["sampling_over_greedy"] = step_ms["decode"] / step_ms["sample"]
        return report

    def _measure_ours(self) -> dict[str, Any]:
        if self._target.name != "torch":
            self._target.kernels()  # Build now, so that compiling does not count as loading time.
        gauges = self._gauges()
        before, start = footprint.in_use(self._device), timer.now()
        engine = self._checkpoint.engine(self._config.model_copy(update=speed.TIMING_CONFIG))
        init_seconds = timer.now() - start
        readers = {"limits": lambda: [gauge.read(2) for gauge in gauges.values()]}
        memory, times = self._run(engine, "ours", before, readers)
        peak_rates = times["limits"]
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
            "limits": {name: rate / 1e9 for name, rate in zip(gauges, peak_rates, strict=True)} or None,
            "workloads": [self._row(engine, workload, times[workload], peak_rates) for workload in self._workloads],
        }

    def _row(self, engine: Any, workload: Timed, times: list[float], peak_rates: list[float]) -> dict[str, Any]:
        seconds, call_seconds = times
        row = {"name": workload.name, "workload": workload.label, "ms": 1000 * seconds, "call_ms": 1000 * call_seconds}
        row["tokens_per_s"] = workload.tokens / seconds
        if isinstance(workload, Workload):
            row["gb_per_s"] = speed.streamed_bytes(engine, workload.screened) / seconds / 1e9
            row["gflop_per_s"] = workload.flops(self._checkpoint.skeleton) / self._config.mp_size / seconds / 1e9
        if peak_rates and (min_seconds := workload.min_seconds(engine, *peak_rates)):
            row["share_of_limit"] = min_seconds / seconds
        return row

    def _run(
        self, model: Any, label: str, before: int | None, readers: dict[str, Callable[[], list[float]]]
    ) -> tuple[dict[str, float], dict[Any, list[float]]]:
        """Return the memory that the model adds, and the medians of what each workload and each reader gives."""
        reset_generation_config(getattr(model, "module", model))
        # Memory-mapped weights count as resident only after they have been read.
        first_pass = Workload("touch", 1, 2, 0 if self._checkpoint.is_encoder else 2)
        (self._workloads[0] if isinstance(self._workloads[0], Call) else first_pass).time(model)
        memory_bytes = {"loaded_mb": footprint.in_use(self._device)}
        has_peak = footprint.reset_peak(self._device)
        runs: dict[Any, Any] = {**readers, **{workload: partial(workload.time, model) for workload in self._workloads}}
        rounds = timer.interleave(runs, self._repeats, progress=partial(terminal.progress, label=label))
        memory_bytes["peak_mb"] = footprint.peak(self._device) if has_peak else None
        memory = {
            key: (size - before) / 1e6 for key, size in memory_bytes.items() if size is not None and before is not None
        }
        return memory, {key: [*map(statistics.median, zip(*values, strict=True))] for key, values in rounds.items()}

    def _gauges(self) -> dict[str, limits.Gauge]:
        """Return the hardware gauges. They run our kernels, so the torch fallback, which compiles nothing, has none."""
        if self._target.name == "torch":
            return {}
        dtype = torch.int8 if self._quantization else self._dtype  # A file's codes are multiplied as our own are.
        return {"gb_per_s": limits.bandwidth(self._device), "gflop_per_s": limits.arithmetic(self._device, dtype)}
