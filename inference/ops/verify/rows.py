"""Probes of the kernels that work on one row at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ...config import DTYPE_NAMES
from ...spec import LogitsSpec
from ..layer_norm import LayerNormOp, RMSNormOp, layer_norm_and_sum, rms_norm_and_sum
from ..mask import MaskOp, mask_attention
from ..plan.norm import Norm
from ..plan.residual import ResidualOp
from ..plan.sample import SampleOp, ScaleLogitsOp
from ..plan.sample_batch import LogitBias, SampleBatch, SampleSettings
from ..softmax import SoftmaxOp, softmax
from .probe import TOLERANCES, Probe, Side

_WIDTHS = 37, 1032, 16400  # Part of a warp and misaligned; several warps; more than registers hold.
_HISTORY = np.array([5000, 17, 9000, 17, 5000, 4096], np.int32)
_SAMPLINGS = (
    SampleSettings(),
    SampleSettings(banned_ids=(5000,), num_top_logprobs=5),
    SampleSettings(0.83, 0.8, mask=np.full(282, 0x5555AAAA, np.int32)),
    SampleSettings(0.83, 1.2, top_k=40, bias=LogitBias({5000: -torch.inf, 8: 4.0})),
    SampleSettings(0.83, 1.0, 0, 0.9, 0.0, 2.0, 0.5, 0.25, _HISTORY, prompt_length=2, num_top_logprobs=0),
    SampleSettings(0.83, 3.0, top_k=900, top_p=0.95, min_p=0.001, banned_ids=(5000,)),
)


def softmaxes() -> Iterator[Probe]:
    for (dtype, tolerance), width in product(TOLERANCES.items(), _WIDTHS):
        yield Probe(f"softmax_{DTYPE_NAMES[dtype]}", f"{width} keys", partial(_softmax, dtype, width), tolerance)


def _softmax(dtype: torch.dtype, width: int, side: Side) -> list[Tensor]:
    op, (x, mask) = SoftmaxOp(_target=side.target), side.normal(2, 1, 1, 2, width, dtype=dtype)
    alibi, seed = side.normal(1, 1, 1, width), torch.tensor([3, 4], device=side.device)
    return [
        softmax(op, x, mask, alibi, 0.7, True, width - 5, None, 0.0),
        softmax(op, x, mask > 1, None, 1.0, False, 0, seed, 0.2),
    ]


def norms(kind: type[LayerNormOp | RMSNormOp]) -> Iterator[Probe]:
    for (dtype, tolerance), width in product(TOLERANCES.items(), _WIDTHS):
        yield Probe(
            f"{kind.name}_{DTYPE_NAMES[dtype]}", f"width {width}", partial(_norm, kind, dtype, width), tolerance
        )


def _norm(kind: type[LayerNormOp | RMSNormOp], dtype: torch.dtype, width: int, side: Side) -> list[Tensor]:
    (x, residual), (bias, gain, shift) = side.normal(2, 2, width, dtype=dtype), side.normal(3, width, dtype=dtype)
    function, beta = (layer_norm_and_sum, shift) if kind is LayerNormOp else (rms_norm_and_sum, None)
    return list(function(kind(_target=side.target), x + 1, bias, residual, gain, beta, 1e-5, False))


def masks() -> Iterator[Probe]:
    for dtype, (kernel, call) in product(
        TOLERANCES, {"mask": _fill, "mask_attention": _causal, "mask_spans": _spans}.items()
    ):
        yield Probe(f"{kernel}_{DTYPE_NAMES[dtype]}", "width 37", partial(call, dtype), 0)


def _fill(dtype: torch.dtype, side: Side) -> list[Tensor]:
    return [MaskOp(_target=side.target)(side.normal(9, 37, dtype=dtype), side.normal(37) > 0, 2.0)]


def _causal(dtype: torch.dtype, side: Side) -> list[Tensor]:
    return [mask_attention(MaskOp(_target=side.target), side.normal(2, 37) > -1, 9, True, 20, dtype)]


def _spans(dtype: torch.dtype, side: Side) -> list[Tensor]:
    spans = torch.tensor([[1, 4], [2, 1], [3, 20], [9, 30]], device=side.device)[..., None]
    lengths = torch.tensor([37, 30], device=side.device)
    return [MaskOp(_target=side.target).spans(side.normal(2, 6, 37, dtype=dtype), lengths, *spans, 2.0)]  # type: ignore[call-arg]


def residuals() -> Iterator[Probe]:
    for kind in "layer_norm", "rms_norm":
        yield Probe("residual_fp32", kind, partial(_residual, kind), TOLERANCES[torch.float32])


def _residual(kind: str, side: Side) -> list[Tensor]:
    x, residual, out = side.normal(3, 3, 300)
    ResidualOp(side.target)(
        side.step(2), x, residual, out, Norm(kind, side.normal(300), side.normal(300), 1e-5), 0.5, 3
    )
    return [out]


def samplers() -> Iterator[Probe]:
    yield Probe("sample_fp32", "each kind of draw", _sample, 0)
    yield Probe("process_logits_fp32", "penalties, biases, bans and a mask", _process_logits, 0)
    yield Probe("logprobs_fp32", "the five likeliest tokens", _logprobs, TOLERANCES[torch.float32])
    yield Probe("scale_logits_fp32", "a soft cap", _scale_logits, TOLERANCES[torch.float32])


def _run_sampler(side: Side, rows: Sequence[SampleSettings]) -> SampleBatch:
    logits = (side.normal(len(rows), 9001) * 24).round() / 8  # With many ties.
    logits[:, 5000] = 13
    return SampleOp(side.target).sample(logits, list(rows))


def _sample(side: Side) -> list[Tensor]:
    return [_run_sampler(side, _SAMPLINGS).token_ids]


def _process_logits(side: Side) -> list[Tensor]:
    return [_run_sampler(side, [settings._replace(temperature=0.0) for settings in _SAMPLINGS]).token_ids]


def _logprobs(side: Side) -> list[Tensor]:
    batch = _run_sampler(side, [SampleSettings(num_top_logprobs=5)])
    return [batch.logprobs[:, :6], batch.top_ids[:, :5]]


def _scale_logits(side: Side) -> list[Tensor]:
    ScaleLogitsOp(side.target)(logits := side.normal(3, 1500), LogitsSpec(scale=2.0, soft_cap=3.0), side.step(2))
    return [logits]
