"""Probes of the kernels that add LoRA's updates to a product."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...batching.adapters import Adapter, LoraMatrix
from ...config import DTYPE_NAMES
from ...weights.adapter import in_strips, matrix_key
from ...weights.formats import FP32
from ...weights.packed import Packer
from ..plan.linear import LinearOp
from ..plan.norm import Norm
from .probe import TOLERANCES, Probe, Side

_INPUTS, _OUTPUTS = 300, 270


def probes() -> Iterator[Probe]:
    for dtype in torch.float32, torch.bfloat16:
        for gated in False, True:
            case = "gated" if gated else "in place"
            yield Probe(f"lora_{DTYPE_NAMES[dtype]}", case, partial(_update, dtype, gated), TOLERANCES[torch.float32])


def _update(dtype: torch.dtype, gated: bool, side: Side) -> list[Tensor]:
    """Run four tokens, under two adapters and none, through a matrix of two parts."""
    rows = _OUTPUTS * (1 + gated)
    weight = Packer(side.device, panels=False).pack(side.on_host(rows, _INPUTS) / _INPUTS**0.5, FP32, gated)

    def adapter(rank: int) -> Adapter:
        a, b = side.on_host(2 * rank, _INPUTS) / _INPUTS**0.5, torch.block_diag(*side.on_host(2, rows // 2, rank) / 4)
        a, b = a.to(dtype).float(), b.to(dtype).float()
        matrix = LoraMatrix(1, a, b) if side.target.on_torch("linear") else in_strips(1, a, b, dtype)
        return Adapter("", {matrix_key(weight): matrix}, 2, dtype, side.device)

    step, x, out = side.step(4), side.normal(5, _INPUTS) + 0.3, side.normal(5, _OUTPUTS)
    step.adapters.load(([adapter(3), None, adapter(20)], np.array([2, 1, 0, 2])))
    norm = Norm("layer_norm", side.normal(_INPUTS), side.normal(_INPUTS) / 4, 1e-5)
    LinearOp(side.target)(x, weight, out, step=step, norm=norm, activation="silu" if gated else "none", residual=out)
    return [out]
