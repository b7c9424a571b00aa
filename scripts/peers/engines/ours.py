"""This library: a stock transformers model passed through `init_inference`."""

from functools import lru_cache
from typing import Any

import torch

from inference import __version__, init_inference
from inference.bench import limits, speed, stacks, workloads

from ..catalog import DECODE_STEPS, OUTPUT_TOKENS, Workload
from .stock import Stock


class Ours(Stock):
    def convert(self, model: Any, weight_format: str) -> Any:
        dtype, _, cache = weight_format.partition("+")
        settings = {"dtype": dtype, "kv_dtype": "int8" if cache else None, "self_check": False, **speed.TIMING_CONFIG}
        engine: Any = init_inference(model, **settings)
        self.description, self.megabytes = (
            f"{__version__}, without drafts or prefix reuse",
            engine._runner.model.store.nbytes / 1e6,
        )
        return engine

    def min_seconds(self, workload: Workload) -> float:
        bandwidth, arithmetic = _gauges(self.model.inference_config.dtype)
        if self.kind not in ("decoder", "encoder"):
            request = stacks.random_request(self.model.config, self.kind, workload.length)
            call = stacks.Call("", request, 1, OUTPUT_TOKENS if workload.kind == "call" else 0, workload.batch)
            return call.min_seconds(
                self.model.module, speed.weight_size(self.model) or 0, bandwidth.read(2), arithmetic.read(2)
            )
        new_tokens = {"decode": 1 + DECODE_STEPS, "prefill": 1, "encode": 0}[workload.kind]
        work = workloads.Workload(workload.name, workload.batch, workload.length, new_tokens)
        size, model = speed.streamed_bytes(self.model, work.screened), self.model._runner.model
        if work.decodes:
            size += work.rows * work.length * sum(shape.slot_bytes for shape in model.internal_cache_layout.kv_shapes)
        return max(size / bandwidth.read(2), work.flops(self.model.module) / arithmetic.read(2))


@lru_cache(1)
def _gauges(dtype: torch.dtype) -> tuple[limits.Gauge, limits.Gauge]:
    return limits.bandwidth(torch.device("cpu")), limits.arithmetic(torch.device("cpu"), dtype)


RUNNER = Ours
