"""Probes of the kernel for per-layer embeddings."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...config import DTYPE_NAMES
from ...runtime.abi import TOKEN
from ..plan.layer_input import LayerInputOp, LayerTable
from ..plan.norm import Norm
from .probe import TOLERANCES, Probe, Side


def layer_inputs() -> Iterator[Probe]:
    for dtype in TOLERANCES:
        kernel = f"layer_input_{DTYPE_NAMES[dtype]}"
        yield Probe(kernel, "width 150", partial(_layer_input, dtype), TOLERANCES[torch.float32])


def _layer_input(dtype: torch.dtype, side: Side) -> list[Tensor]:
    tokens, step, gate = np.zeros(3, TOKEN), side.step(3), side.normal(4, 150)
    tokens["id"] = 8, -1, 0
    step.load(tokens)
    table = LayerTable(side.normal(9, 300, dtype=dtype)[:, 150:], 1.5, side.normal(4, 300)[:, 150:])
    norm = Norm("rms_norm", side.normal(150), None, 1e-5)
    LayerInputOp(side.target)(step, gate, side.normal(4, 160)[:, 10:], norm, table, 0.7)
    return [gate]
