"""This library: stock transformers with one more call."""

from typing import Any

import torch

from inference import init_inference
from inference.bench import limits, speed, workloads

from ..catalog import DECODE_STEPS, Workload
from .stock import Stock


class Ours(Stock):
    def convert(self, model: Any, weight_format: str) -> Any:
        engine = init_inference(model, dtype=weight_format)
        self.description = " ".join(repr(engine).split())
        return engine

    def least_seconds(self, workload: Workload) -> float:
        new_tokens = {"decode": 1 + DECODE_STEPS, "prefill": 1, "encode": 0}[workload.kind]
        flops = workloads.Workload(workload.name, workload.batch, workload.length, new_tokens).flops(self.model.module)
        cpu = torch.device("cpu")
        reading = speed.streamed_bytes(self.model) / limits.bandwidth(cpu).read()
        return max(reading, flops / limits.arithmetic(cpu, self.model.inference_config.dtype).read())


RUNNER = Ours
