"""Qwen3-Next: Qwen3.5's layers and Qwen2-MoE's mixtures. A delta layer's input projection is ordered by key head."""

from itertools import accumulate, pairwise
from typing import Any

from ..spec import Ref, ScanShape
from . import qwen2_moe, qwen3_5
from .family import Family

MODEL_TYPES = ("qwen3_next",)


def describe(model: Any) -> Family:
    return qwen3_5.hybrid(model, qwen2_moe.mlp, _projection, output="MoeModelOutputWithPast")


def _projection(path: str, shape: ScanShape) -> Ref:
    def parts(start: int, *widths: int) -> list[list[range]]:
        """Return the runs of rows of each part, in a matrix that has these widths for one key head after another."""
        heads = range(start, start + shape.key_heads * sum(widths), sum(widths))
        return [[range(at + a, at + b) for at in heads] for a, b in pairwise(accumulate(widths, initial=0))]

    group = shape.heads // shape.key_heads
    qkvz = parts(0, shape.key_size, shape.key_size, group * shape.value_size, group * shape.value_size)
    betas, time_steps = parts(shape.channels + shape.inner_width, group, group)
    order = tuple(run for part in (*qkvz, time_steps, betas) for run in part)
    return Ref((f"{path}.in_proj_qkvz", f"{path}.in_proj_ba"), order=order)
