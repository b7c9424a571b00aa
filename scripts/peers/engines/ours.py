"""This library: stock transformers with one more call."""

from typing import Any

from inference import init_inference

from .stock import Stock


class Ours(Stock):
    def convert(self, model: Any, weight_format: str) -> Any:
        engine = init_inference(model, dtype=weight_format)
        self.description = " ".join(repr(engine).split())
        return engine


RUNNER = Ours
