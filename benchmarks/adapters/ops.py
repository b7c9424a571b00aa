"""The standalone ops of `bench --ops`, beside torch and a copy of the same bytes."""

import torch

from inference.bench import ops
from inference.config import DTYPE_NAMES

from ..records import Setup
from .base import Adapter


class Engine(Adapter):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        torch.set_grad_enabled(False)
        dtype = next(dtype for dtype, name in DTYPE_NAMES.items() if name == setup.format)
        self._calls = {case.name: case.calls() for case in ops.dense_cases(torch.device("cpu"), dtype)}

    def run(self, op: str, way: str) -> None:
        self._calls[op][way]()
