"""A matrix that another program has quantized. Each file format's reader turns its own bytes into `Groups`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
"""The values of the codes of GGUF's IQ4_NL and IQ4_XS."""
FP4_LEVELS = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
"""Twice the values of the 4-bit floats (E2M1) of MXFP4 and NVFP4."""


@dataclass(frozen=True)
class Scheme:
    """How codes stand for weights: `weight = scale * level + offset`, with a scale for each group of inputs."""

    name: str
    """The name that users know, such as "Q4_K" or "AWQ"."""
    bits: int
    group: int
    """The number of consecutive inputs that share a scale. A row's last group may be shorter."""
    has_offsets: bool = False
    table: tuple[int, ...] | None = None
    """The level of each code. Without a table, it is `code - 2 ** (bits - 1)`."""

    @property
    def level_range(self) -> tuple[int, int]:
        half = 1 << self.bits - 1
        return (-half, half - 1) if self.table is None else (min(self.table), max(self.table))

    def levels(self, codes: Tensor) -> Tensor:
        """Return the level of each code, as int8."""
        if self.table is None:
            return (codes - (1 << self.bits - 1)).view(torch.int8)
        table = torch.tensor(self.table, dtype=torch.int8, device=codes.device)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)


class Groups(NamedTuple):
    """Some rows of a quantized matrix."""

    codes: Tensor
    """uint8 `[rows, inputs]`."""
    scales: Tensor
    """fp32 `[rows, groups]`."""
    offsets: Tensor | None = None
    """fp32 `[rows, groups]`, if the scheme has offsets."""

    def dequantize(self, scheme: Scheme) -> Tensor:
        """Return the fp32 `[rows, inputs]` weights."""
        inputs = self.codes.shape[1]
        values = _by_group(scheme.levels(self.codes), min(scheme.group, inputs)).float().mul_(self.scales[..., None])
        return (values if self.offsets is None else values.add_(self.offsets[..., None])).flatten(1)[:, :inputs]


class QuantizedMatrix(ABC):
    """A `Matrix` of the dequantized weights, which can also give its codes. Both are read a few rows at a time."""

    def __init__(self, scheme: Scheme, shape: tuple[int, int], order: Tensor | None = None) -> None:
        """`order` is for matrices whose groups are not consecutive inputs, as with GPTQ's `desc_act`. Column j of the
        codes then belongs to input `order[j]`."""
        self.scheme, self.shape, self.order = scheme, shape, order

    @abstractmethod
    def groups(self, rows: slice) -> Groups:
        """Read the rows from `rows.start` to `rows.stop`."""

    def __getitem__(self, rows: slice) -> Tensor:
        return in_input_order(self.groups(rows).dequantize(self.scheme), self.order)


def in_input_order(values: Tensor, order: Tensor | None) -> Tensor:
    """Move column j of `values` to column `order[j]`."""
    return values if order is None else torch.empty_like(values).index_copy_(1, order.long(), values)


def round_to_8_bits(values: Tensor, group: int, power_of_two: bool = False) -> Groups:
    """Round `[rows, inputs]` values to 8-bit codes. Scales that are a `power_of_two` suit 8-bit floats, of which all
    that are at least an eighth of their group's largest then stay exact."""
    grouped = _by_group(values.float(), group)
    scales = grouped.abs().amax(2) / 127
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    levels = (grouped / scales[..., None]).nan_to_num_(0, 0, 0).round_()
    return Groups(levels.add_(128).to(torch.uint8).flatten(1)[:, : values.shape[1]], scales)


def _by_group(values: Tensor, group: int) -> Tensor:
    missing = -values.shape[1] % group
    return (F.pad(values, (0, missing)) if missing else values).unflatten(1, (-1, group))
