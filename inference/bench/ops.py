"""Times each op beside eager torch, torch.compile of the same formula, and a copy of the same bytes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import terminal
from ..config import DTYPE_NAMES
from ..nn import fuse_add_softmax_dropout
from ..ops import LayerNormOp, MaskOp, RMSNormOp, SoftmaxOp
from . import timer
from .limits import device_seconds

SCORES = (8, 12, 512, 512)
SPECTROGRAM = (64, 80, 4000)
ROUNDS = 9


@dataclass(frozen=True)
class Case:
    """One op to time. `ours` and `formula` compute the same result from `x`. `writes` says where `ours` can put it:
    "out" (an `out=` argument), "new" (a new tensor) or "in place"."""

    name: str
    x: Tensor
    ours: Callable[..., Tensor]
    formula: Callable[[Tensor], Tensor]
    writes: str = "out"
    share: float = 1.0
    """The fraction of `x` that the op has to touch."""

    def calls(self) -> dict[str, Callable[[], Tensor]]:
        """Return the ways to time: our op, that op with `out=`, torch's formula, and a copy of as many bytes."""
        source = self.x.flatten()[: round(self.share * self.x.numel())]
        out = torch.zeros_like(source)
        calls: dict[str, Callable[[], Tensor]] = {"ours": partial(self.ours, self.x)}
        calls |= {"eager": partial(self.formula, self.x), "copy": partial(out.copy_, source)}
        return calls | ({"out": partial(self.ours, self.x, out=out.view_as(self.x))} if self.writes == "out" else {})


def measure_all() -> dict[str, Any]:
    """Return the report that `bench --ops --json` prints."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows: list[dict[str, Any]] = []
    with torch.no_grad():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            rows += map(measure, terminal.progress(list(dense_cases(device, dtype)), DTYPE_NAMES[dtype]))
        small, large = map(measure, span_cases(device))
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "rows": [*rows, small, large],
        "spans": {"masked_ratio": large["bytes"] / small["bytes"], "time_ratio": large["ours_ms"] / small["ours_ms"]},
    }


def dense_cases(device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    batch, heads, queries, keys = SCORES
    x = torch.randn(SCORES[1:], device=device).to(dtype).repeat(batch, 1, 1, 1)
    res, (gain, shift) = x.flip(1), torch.randn(2, keys, device=device).to(dtype)
    key = torch.arange(keys, device=device)
    padded = (key >= torch.linspace(keys, keys / 2, batch, device=device)[:, None])[:, None, None]
    mask = torch.zeros_like(padded, dtype=dtype).masked_fill_(padded, torch.finfo(dtype).min)
    alibi = (2 ** (-8 / heads * torch.arange(1, heads + 1, device=device))[:, None, None] * key).to(dtype)
    future = key > key[-queries:, None]
    yield Case(
        "softmax",
        x,
        partial(SoftmaxOp(), attn_mask=mask, alibi=alibi, triangular=True, layer_scale=0.125),
        lambda x: (x * 0.125 + alibi + mask).masked_fill(future, -math.inf).softmax(-1),
    )
    yield Case("plain_softmax", x, SoftmaxOp(), lambda x: x.softmax(-1))
    yield Case(
        "softmax_dropout",
        x,
        lambda x: fuse_add_softmax_dropout(True, None, mask, x, 64, 0.1),
        lambda x: functional.dropout((x * 0.125 + mask).softmax(-1), 0.1),
        writes="new",
    )
    yield Case(
        "layer_norm",
        x,
        partial(LayerNormOp(), gamma=gain, beta=shift, epsilon=1e-5),
        lambda x: functional.layer_norm(x, [keys], gain, shift, 1e-5),
    )
    yield Case(
        "layer_norm_residual",
        x,
        partial(LayerNormOp().layer_norm_residual, bias=shift, res=res, gamma=gain, beta=shift, epsilon=1e-5),
        lambda x: functional.layer_norm(x + shift + res, [keys], gain, shift, 1e-5),
    )
    yield Case(
        "rms_norm",
        x,
        partial(RMSNormOp(), gamma=gain, epsilon=1e-5),
        lambda x: functional.rms_norm(x, [keys], gain, 1e-5),
    )
    yield Case("mask", x, partial(MaskOp(), mask=future, value=-1e4), lambda x: x.masked_fill(future, -1e4))


def span_cases(device: torch.device) -> Iterator[Case]:
    """Yield two cases, narrow and then wide, that mask one frequency span and one time span in each sample."""
    batch, bins, frames = SPECTROGRAM
    op, x = MaskOp(), torch.randn(SPECTROGRAM, device=device)
    for divisor in (40, 4):
        widths = [torch.full((batch, 1), math.ceil(size / divisor), device=device) for size in (bins, frames)]
        starts = [torch.randint(size // 2, (batch, 1), device=device) for size in (bins, frames)]
        spans = {"freq_starts": starts[0], "freq_widths": widths[0], "time_starts": starts[1], "time_widths": widths[1]}
        share = 1 - (1 - int(widths[0][0]) / bins) * (1 - int(widths[1][0]) / frames)
        ours = partial(op.spans, lengths=None, value=0.0, **spans)
        yield Case(f"spans {share:.0%}", x, ours, partial(_fill_spans, starts, widths), "in place", share)


def _fill_spans(starts: list[Tensor], widths: list[Tensor], x: Tensor) -> Tensor:
    offsets = [torch.arange(size, device=x.device) - start for size, start in zip(x.shape[1:], starts, strict=True)]
    bins, frames = ((offset >= 0) & (offset < width) for offset, width in zip(offsets, widths, strict=True))
    return x.masked_fill_(bins[:, :, None] | frames[:, None, :], 0)


def measure(case: Case) -> dict[str, Any]:
    x, calls = case.x, case.calls()
    row: dict[str, Any] = {"op": case.name, "dtype": DTYPE_NAMES[x.dtype], "shape": [*x.shape]}
    row["bytes"] = round(case.share * x.numel()) * x.itemsize
    try:
        compiled = partial(torch.compile(case.formula, fullgraph=True, dynamic=False), x)
        compiled()
        calls["compiled"] = compiled
    except RuntimeError as error:  # torch.compile needs a compiler, which a machine on the fallback may lack.
        row["compile_error"] = str(error).strip().partition("\n")[0]
    repeats = 20 if x.is_cuda else 1  # A GPU would otherwise wait for each launch.
    runs = {name: partial(device_seconds, call, x.device, repeats) for name, call in calls.items()}
    times = timer.medians(timer.interleave(runs, ROUNDS))
    row |= {f"{name}_ms": 1000 * seconds for name, seconds in times.items()}
    row |= {f"vs_{name}": times[name] / times["ours"] for name in ("eager", "compiled") if name in times}
    return row | {"vs_copy": times["copy"] / times.get("out", times["ours"])}
