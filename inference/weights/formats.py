"""What a weight format is, and the floating ones. Each says how it stores a matrix, reads it back and multiplies by it
on the torch path. Their kernels are in csrc/inference/cpu/formats.h and cuda/weight_rows.cuh.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import DTYPE_NAMES

BLOCK = 64
"""Stored rows are padded with zeros to a multiple of this many inputs. It is also the size of the rotation."""

Parts = dict[str, Tensor]
"""What a format keeps beside the codes: fp32 vectors, named as in the kernels' params."""


class Chunks(Protocol):
    """A matrix, some rows at a time. It can be read more than once."""

    rows: int

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class WeightFormat:
    """Floating-point weights, as they are. Quantized formats override the methods."""

    name: str
    dtype: torch.dtype
    """Of a stored element, or code."""
    lane: int
    """How many codes of one output stand together in a panel, as the dot-product instructions want them."""
    operand: torch.dtype
    """The dtype in which a GPU's tensor cores multiply the codes."""
    exact: bool = False
    """It stands for fp32 values, so activations must not be rounded to it."""
    quantized: bool = False
    """It has a scale for each stored row, and a CPU kernel that does what `encode` does, straight into panels."""

    @property
    def selected(self) -> "WeightFormat":
        """The format that the config names when a matrix gets this one."""
        return FP32 if self.exact else self

    @property
    def kernel(self) -> str:
        """The suffix of its kernels."""
        return self.name if self.quantized else DTYPE_NAMES[self.dtype]

    @property
    def row_parts(self) -> tuple[str, ...]:
        """The parts with a value for each stored row."""
        return ("scales",) if self.quantized else ()

    def row_size(self, inputs: int) -> int:
        """In codes."""
        return inputs + -inputs % BLOCK

    def column_parts(self, chunks: Chunks, conditioned: bool, input_sizes: Tensor | None) -> Parts:
        """The parts with a value for each input. A `conditioned` matrix is an LM head or an embedding table."""
        return {}

    def encode(self, values: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        """From `[n, inputs]` to the codes, `[n, row size]`, and those rows' parts."""
        return pad_inputs(values.to(self.dtype)), {}

    def widen(self, codes: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
        """The first `inputs` numbers that each row of codes stands for, before any part."""
        return codes[:, :inputs].to(dtype)

    def decode(self, codes: Tensor, parts: Parts, rows: slice | Tensor, inputs: int) -> Tensor:
        """The fp32 `[n, inputs]` values of the stored `rows`."""
        return self.widen(codes, inputs, torch.float32)

    def multiply(self, x: Tensor, parts: Parts, times_codes: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` times the values, given the product with the widened codes."""
        return times_codes(x)

    def to_panel(self, codes: Tensor) -> Tensor:
        """Rows of codes as a panel holds them."""
        return codes

    def from_panel(self, held: Tensor) -> Tensor:
        return self.to_panel(held)


FP32 = WeightFormat("fp32", torch.float32, 1, torch.float32, exact=True)
FP16 = WeightFormat("fp16", torch.float16, 1, torch.float16)
BF16 = WeightFormat("bf16", torch.bfloat16, 2, torch.bfloat16)
FP32_AS_BF16 = WeightFormat("fp32_as_bf16", torch.bfloat16, 2, torch.bfloat16, exact=True)
"""For an fp32 matrix whose values are all bf16 values: half the bytes to read, and the same results."""


def pad_inputs(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % BLOCK
    return F.pad(x, (0, missing)) if missing else x
