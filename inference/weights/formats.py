"""`WeightFormat`, and the floating-point formats. A format defines how a matrix is encoded, decoded and multiplied on
the torch path. The kernels are in csrc/inference/cpu/formats.h and cuda/weight_rows.cuh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import DTYPE_NAMES

BLOCK = 64
"""Stored rows are zero-padded to a multiple of this many inputs. It is also the size of the Hadamard rotation."""

Parts = dict[str, Tensor]
"""The vectors that a format stores beside the codes, such as scales. They are named as in the kernels' params."""


class Chunks(Protocol):
    """A matrix that yields its rows in chunks, and can be iterated more than once."""

    rows: int

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class WeightFormat:
    """A format that stores floating-point weights unchanged. Quantized formats override the methods."""

    name: str
    dtype: torch.dtype
    """The dtype of a stored element, which is called a code."""
    lane: int
    """The number of consecutive codes of one output in a panel, as the dot-product instructions need them."""
    operand: torch.dtype
    """The dtype in which a GPU's tensor cores multiply the codes."""
    exact: bool = False
    """Whether the codes represent fp32 values, so that activations must not be rounded to `dtype`."""
    quantized: bool = False
    """Whether the codes are integers, with a scale per stored row."""

    @property
    def selected(self) -> "WeightFormat":
        """The format that the user selects in the config to get this one."""
        return FP32 if self.exact else self

    @property
    def kernel(self) -> str:
        """The suffix of this format's kernel names."""
        return self.name if self.quantized else DTYPE_NAMES[self.dtype]

    @property
    def variant(self) -> int:
        """Tells apart the formats that share their kernels' names."""
        return 0

    @property
    def row_parts(self) -> tuple[str, ...]:
        """The names of the parts that have one value per stored row."""
        return ("scales",) if self.quantized else ()

    def row_size(self, inputs: int) -> int:
        """Return the number of codes in a stored row."""
        return inputs + -inputs % BLOCK

    def column_parts(self, chunks: Chunks, mean_centered: bool, input_sizes: Tensor | None) -> Parts:
        """Compute the parts that have one value per input. `mean_centered` marks an LM head or an embedding table."""
        return {}

    def encode(self, values: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        """Encode `[n, inputs]` values. Return the `[n, row size]` codes and the parts of those rows."""
        return pad_inputs(values.to(self.dtype)), {}

    def widen(self, codes: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
        """Convert each row of codes to its first `inputs` values, without applying any part."""
        return codes[:, :inputs].to(dtype)

    def decode(self, codes: Tensor, parts: Parts, rows: slice | Tensor, inputs: int) -> Tensor:
        """Return the fp32 `[n, inputs]` values of the stored `rows`."""
        return self.widen(codes, inputs, torch.float32)

    def multiply(self, x: Tensor, parts: Parts, multiply_codes: Callable[[Tensor], Tensor]) -> Tensor:
        """Multiply `x` by the decoded matrix, given a function that multiplies by the widened codes."""
        return multiply_codes(x)

    def to_panel(self, codes: Tensor) -> Tensor:
        """Convert rows of codes to the encoding that a panel stores."""
        return codes

    def from_panel(self, panel_codes: Tensor) -> Tensor:
        return self.to_panel(panel_codes)


FP32 = WeightFormat("fp32", torch.float32, 1, torch.float32, exact=True)
FP16 = WeightFormat("fp16", torch.float16, 1, torch.float16)
BF16 = WeightFormat("bf16", torch.bfloat16, 2, torch.bfloat16)
FP32_AS_BF16 = WeightFormat("fp32_as_bf16", torch.bfloat16, 2, torch.bfloat16, exact=True)
"""The format of an fp32 matrix whose values all fit bf16 exactly: half the bytes to read, and the same results."""


def pad_inputs(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % BLOCK
    return F.pad(x, (0, missing)) if missing else x
