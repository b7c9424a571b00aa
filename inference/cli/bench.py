"""`bench`: a model's speed and memory beside stock transformers and the limits of the hardware."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import env
from ..config import DTYPE_NAMES, InferenceConfig
from ..runtime import backend, limits
from . import footprint, output, settings, speed, workloads
from .workloads import Workload

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

Timings = dict[Workload, tuple[float, float]]
_SPEED = {
    "workload": ("Workload", ""),
    "ms": ("ms", ",.2f"),
    "tokens_per_s": ("Tokens/s", ",.1f"),
    "stock_tokens_per_s": ("Stock", ",.1f"),
    "speedup": ("Speed-up", ".2f"),
    "gb_per_s": ("GB/s", ",.1f"),
    "gflop_per_s": ("GFLOP/s", ",.0f"),
    "share_of_limit": ("Of limit", ".0%"),
}
_MEMORY = {"model": ("Memory added, MB", ""), "loaded_mb": ("Loaded", ",.0f"), "peak_mb": ("Peak", ",.0f")}


def run(args: Namespace) -> int:
    if args.ops:
        from . import bench_ops

        if args.threads:
            torch.set_num_threads(args.threads)
        bench_ops.run(args.json)
        return 0
    if args.new_tokens < 2:
        raise ValueError("--new-tokens must be at least 2: decoding is timed from one token to the next")
    config = settings.resolve(args, args.dtype)

    from .checkpoint import Checkpoint
    from .random_model import RandomLlama

    checkpoint = RandomLlama() if args.random_1b else Checkpoint(args.model, task_head=False)
    chosen = workloads.choose(args, checkpoint.is_encoder, checkpoint.positions)
    with torch.no_grad():
        report = _Bench(checkpoint, config, chosen, args.repeats, with_stock=not args.no_stock).measure()
    if args.json:
        output.print_json(report)
    else:
        _show(report)
    return 0


class _Bench:
    """Holds one model at a time, so that the memory of each is its own."""

    def __init__(
        self, checkpoint: "Checkpoint", config: InferenceConfig, chosen: list[Workload], repeats: int, with_stock: bool
    ) -> None:
        self._checkpoint, self._config, self._workloads, self._repeats = checkpoint, config, chosen, repeats
        self._device = config.device or torch.device("cpu")
        self._dtype = config.dtype or checkpoint.own_dtype()
        usual = torch.float32 if self._device.type == "cpu" else torch.float16  # Stock has no int8.
        self._stock_dtype = (usual if self._dtype == torch.int8 else self._dtype) if with_stock else None
        whole = config.model_copy(update={"dtype": self._stock_dtype, "mp_size": 1})
        for workload in chosen:
            length = workload.length + max(workload.new_tokens - 1, 0)
            # Stock holds a layer's activations for the whole batch at once: about 16 times the hidden states.
            width = 16 * checkpoint.config.hidden_size * self._stock_dtype.itemsize if self._stock_dtype else 0
            activations = workload.rows * workload.length * width
            checkpoint.check_request(whole if with_stock else config, workload.rows, length, activations)

    def measure(self) -> dict[str, Any]:
        report, ours = self._ours()
        most = report["limits"]
        stock: Timings = {}
        if self._stock_dtype is not None:
            report["memory"]["stock"], stock = self._stock()
            report["stock_dtype"] = DTYPE_NAMES[self._stock_dtype]
        report["workloads"] = rows = []
        for workload, (seconds, whole) in ours.items():
            flops = workload.flops(self._checkpoint.skeleton) / self._config.mp_size
            rates = {"gb_per_s": report["weight_bytes"] / seconds / 1e9, "gflop_per_s": flops / seconds / 1e9}
            row = {"name": workload.name, "workload": workload.label, "ms": 1000 * seconds, "call_ms": 1000 * whole}
            row |= {"tokens_per_s": workload.tokens / seconds, **rates}
            if most:
                row["share_of_limit"] = max(rates[key] / most[key] for key in rates)
            if stock:
                stock_seconds, stock_whole = stock[workload]
                row |= {"stock_tokens_per_s": workload.tokens / stock_seconds, "speedup": stock_seconds / seconds}
                row |= {"stock_call_ms": 1000 * stock_whole, "call_speedup": stock_whole / whole}
            rows.append(row)
        step = {workload.name: seconds for workload, (seconds, _) in ours.items()}
        if "decode" in step and "sample" in step:
            report["sampling_over_greedy"] = step["decode"] / step["sample"]
        return report

    def _ours(self) -> tuple[dict[str, Any], Timings]:
        from ..hf import init_inference

        if self._native():
            backend.get(self._device, env.read())  # A first build is no part of init_inference's time.
        gauges = self._gauges()
        readings: dict[str, list[float]] = {name: [] for name in gauges}

        def read_gauges() -> None:
            for name, gauge in gauges.items():
                readings[name].append(gauge.read(2) / 1e9)

        before = footprint.in_use(self._device)
        model = self._checkpoint.load(self._dtype if self._dtype.is_floating_point else None)
        start = time.perf_counter()
        engine = init_inference(model, self._config)
        init_seconds = time.perf_counter() - start
        memory, timings = self._run(engine, "ours", before, read_gauges)
        return {
            "model": self._checkpoint.name,
            "engine": repr(engine),
            "dtype": DTYPE_NAMES[self._dtype],
            "threads": torch.get_num_threads(),
            "ranks": self._config.mp_size,
            "repeats": self._repeats,
            "init_seconds": init_seconds,
            "weight_bytes": speed.streamed_bytes(engine),
            "memory": {"ours": memory},
            "limits": {name: statistics.median(values) for name, values in readings.items()} or None,
        }, timings

    def _stock(self) -> tuple[dict[str, float], Timings]:
        before = footprint.in_use(self._device)
        return self._run(self._checkpoint.load(self._stock_dtype).to(self._device), "stock", before)

    def _run(
        self, model: Any, label: str, before: int | None, before_turn: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, float], Timings]:
        from .checkpoint import decode_plainly

        decode_plainly(getattr(model, "module", model))
        Workload("touch", 1, 2, 0 if self._checkpoint.is_encoder else 2).time(model)  # Mapped weights count once read.
        held = {"loaded_mb": footprint.in_use(self._device)}
        has_peak = footprint.reset_peak(self._device)
        # The workloads and gauges take turns, so that a drift in the machine's speed meets all alike. The first turn
        # warms up.
        samples: dict[Workload, list[tuple[float, float]]] = {workload: [] for workload in self._workloads}
        for workload in output.progress(self._workloads * (1 + self._repeats), label):
            if workload is self._workloads[0]:
                before_turn()
            samples[workload].append(workload.time(model))
        held["peak_mb"] = footprint.peak(self._device) if has_peak else None
        memory = {key: (size - before) / 1e6 for key, size in held.items() if size is not None and before is not None}
        return memory, {
            workload: (statistics.median(one for one, _ in timed), statistics.median(whole for _, whole in timed))
            for workload, (_, *timed) in samples.items()
        }

    def _native(self) -> bool:
        wanted = self._config.replace_with_kernel_inject and env.read().fallback != set(env.OPS)
        return wanted and backend.kind(self._device) is not None

    def _gauges(self) -> dict[str, limits.Gauge]:
        """They run kernels of ours, so there are none where nothing may be compiled."""
        if not self._native():
            return {}
        return {"gb_per_s": limits.bandwidth(self._device), "gflop_per_s": limits.arithmetic(self._device, self._dtype)}


def _show(report: dict[str, Any]) -> None:
    beside = f", beside stock {report['stock_dtype']}" if "stock_dtype" in report else ""
    output.say(f"{report['model']} in {report['dtype']}{beside}; threads: {report['threads']}\n{report['engine']}")
    output.table(_SPEED, report["workloads"])
    output.say(f"Medians of {report['repeats']}. When decoding, ms is the time from one token to the next.")
    if most := report["limits"]:
        output.say(f"Limits in this run: {most['gb_per_s']:,.1f} GB/s read, {most['gflop_per_s']:,.0f} GFLOP/s.")
    for row in report["workloads"]:
        if row["name"] == "decode" and "call_speedup" in row:
            output.say(f"The whole generate call, prompt included, is {row['call_speedup']:.2f} times stock's speed.")
    if "sampling_over_greedy" in report:
        output.say(f"Sampling (top-k 50, top-p 0.9) runs at {report['sampling_over_greedy']:.0%} of greedy's speed.")
    output.say(f"init_inference took {report['init_seconds']:.2f} s.")
    output.table(_MEMORY, [{"model": name, **sizes} for name, sizes in report["memory"].items()])
