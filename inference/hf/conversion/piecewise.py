"""A product in fp32 that never holds an fp32 copy of its matrix."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

_PIECE = 1 << 21  # Elements of a weight that are widened at a time.


def linear(x: Tensor, take: Callable[[slice], Tensor], rows: range, bias: Tensor | None) -> Tensor:
    """`take` gives a run of the matrix's `rows`."""
    x, step = x.float(), max(_PIECE // x.shape[-1], 1)
    # Made first: with a small result kept after each piece, glibc cannot reuse the pieces' memory.
    result = x.new_empty(*x.shape[:-1], len(rows))
    for at in range(0, len(rows), step):
        run = rows[at : at + step]
        result[..., at : at + step] = F.linear(x, take(slice(run.start, run.stop)).float())
    return result if bias is None else result.add_(bias)
