"""All-reduce and all-gather for tensor parallelism. Between the CPU ranks of one machine they are ordinary kernels."""

import torch

from ...batching.step import Step
from ...distributed.ranks import Ranks
from ...distributed.segment import SharedLink, byte_bounds
from ...runtime.plan import submit_native, submit_python
from .base import check_rows


def all_reduce(ranks: Ranks, step: Step, x: torch.Tensor) -> None:
    """Sum the step's rows of `x` over all ranks, in place."""
    if isinstance(link := ranks.link, SharedLink):
        check_rows(step.tokens.device, len(x), x=(x, x.shape[1]))
        fields = link.fields | {"step": step.header, "rows": len(x), "width": x.shape[1], "x": x}
        submit_native(link.kernels, x.device, "all_reduce_fp32", fields, x.numel())
    elif ranks.size > 1:
        submit_python(lambda: ranks.all_reduce(_active_rows(ranks, step, x)), capturable=ranks.capturable)


def all_gather(ranks: Ranks, step: Step, part: torch.Tensor, out: torch.Tensor) -> None:
    """Fill the step's rows of `out` by concatenating the columns of every rank's `part`."""
    width = out.shape[1]
    check_rows(step.tokens.device, len(out), part=(part, len(ranks.shard_range(width))), out=(out, width))
    if isinstance(link := ranks.link, SharedLink):
        bounds = byte_bounds(ranks.bounds(width), out.element_size())
        fields = link.fields | {"step": step.header, "rows": len(out), "bounds": bounds, "part": part, "out": out}
        submit_native(link.kernels, out.device, "all_gather_bytes", fields, out.numel())
    else:
        submit_python(
            lambda: ranks.all_gather(_active_rows(ranks, step, part), _active_rows(ranks, step, out)),
            capturable=ranks.capturable,
        )


def _active_rows(ranks: Ranks, step: Step, x: torch.Tensor) -> torch.Tensor:
    """Return the step's rows of `x`. A CUDA graph fixes the row count, so it also gets some unused rows. They are
    harmless, because rows are independent."""
    return x[: step.rounded_count if ranks.capturable else step.count]
