"""Reads the bounds to which Gemma 4's vision tower clamps the inputs and outputs of its linear layers."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...families.family import UnsupportedModel, vector
from ...layers.transformer import Transformer
from ...ops.plan.clipped_linear import Bounds, ClippedLinearOp
from ...weights.entries import Entry
from ...weights.packed import PackedWeight
from .source import module_at

_BUFFERS = ("input_min", "input_max", "output_min", "output_max")


def _clippers(entry: Entry) -> list[str]:
    return [path.rpartition(".")[0] for path in entry.ref.paths] if entry.is_matrix else []


def buffer_entries(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield an entry for each bound, so that the audit knows it as a learned value."""
    for path in (path for entry in entries for path in _clippers(entry)):
        yield from (Entry(f"{path}.{name}", "bound", "vector", vector(path, name), ()) for name in _BUFFERS)


def read_bounds(model: Any, entry: Entry) -> Bounds:
    modules = [module_at(model, path) for path in _clippers(entry)]
    inputs, *others = {(float(module.input_min), float(module.input_max)) for module in modules}
    if others:
        raise UnsupportedModel(f"{', '.join(_clippers(entry))} clamp the same input to different bounds")
    outputs = [[float(module.output_min), float(module.output_max)] for module in modules]
    rows = torch.tensor([module.linear.out_features for module in modules], device="cpu")
    return Bounds(inputs, torch.tensor(outputs, dtype=torch.float32, device="cpu").T.repeat_interleave(rows, 1))


def clip_products(block: Transformer, stock_block: Any, entries: Iterable[Entry]) -> None:
    """Replace the op of each of the block's products. Each is the `linear` of the module that holds its matrix."""
    bounds = {id(block.store.matrices[x.name]): read_bounds(stock_block, x) for x in entries if x.is_matrix}
    for holder in [module for sublayer in block.sublayers for module in sublayer.op.modules()]:
        for weight in [value for value in vars(holder).values() if isinstance(value, PackedWeight)]:
            holder.linear = ClippedLinearOp(block.target, weight, bounds[id(weight)])
