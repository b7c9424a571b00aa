"""Packs the patches that a vision tower gives to a block, as its mask or its segment boundaries describe them."""

from dataclasses import dataclass

import numpy as np
import torch

from .packing import Batch, Inputs, pack_batch


@dataclass(frozen=True)
class Patches:
    batch: Batch
    order: torch.Tensor | None = None
    """For each of the batch's tokens, its index among the flattened patches, if they had to be reordered."""


def pack_patches(rows: int, length: int, mask: torch.Tensor | None, boundaries: torch.Tensor | None) -> Patches | None:
    """`mask` is `[rows, 1, queries, keys]`, and `boundaries` has the cumulative lengths of one row's segments. Return
    None if the keys that each patch sees cannot be made a range."""
    batch = pack_batch(Inputs(rows, length, causal=False), torch.device("cpu"))
    table = batch.table.reshape(rows, length)
    if boundaries is not None:
        edges = boundaries.cpu().numpy()
        lengths = np.diff(edges)
        if mask is not None or rows != 1 or edges[0] != 0 or edges[-1] != length or (lengths < 0).any():
            return None
        table["first"], table["last"] = np.repeat(edges[:-1], lengths), np.repeat(edges[1:], lengths)
    if mask is None:
        return Patches(batch)
    if mask.dim() != 4 or (mask.shape[1], mask.shape[3]) != (1, length):
        return None
    mask = mask[:, 0, :1] if mask.stride(2) == 0 else mask[:, 0]
    seen = mask if mask.dtype == torch.bool else mask == 0
    is_binary = mask.dtype == torch.bool or bool((seen | (mask <= torch.finfo(mask.dtype).min)).all())
    counts = seen.sum(2).cpu().expand(rows, length)
    if not is_binary or not counts.all():
        return None
    if (seen == seen[:, :1]).all():  # Padding, which has holes where the image is narrower than its canvas.
        table["last"] = counts.numpy()
        order = seen[:, 0].logical_not().cpu().expand(rows, length).argsort(dim=1, stable=True)
        return Patches(batch, (order + length * torch.arange(rows, device="cpu")[:, None]).flatten())
    first = seen.byte().argmax(2).cpu().expand(rows, length)
    table["first"], table["last"] = first.numpy(), (first + counts).numpy()
    in_blocks = torch.equal(seen.cpu().expand(rows, -1, -1), first[:, :, None] == first[:, None, :])
    return Patches(batch) if in_blocks and (first.diff() >= 0).all() else None
