"""The weight formats. Each says how it stores a matrix, reads it back and multiplies by it on the torch path.

Their kernels are in csrc/inference/cpu/formats.h and cuda/gemv.cu, under the name of the stored dtype.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import floating_dtype

BLOCK = 64
"""Stored rows are padded with zeros to a multiple of this many inputs. It is also the size of int8's rotation."""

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
    """How many inputs of one output stand together in a panel, as the dot-product instructions want them."""
    operand: torch.dtype
    """The dtype in which a GPU's tensor cores multiply the codes."""
    gemv_rows: int = 8
    """Up to this many rows our CUDA kernel runs, which takes 1 or 4 at a time. Past them the tensor cores win."""
    exact: bool = False
    """It stands for fp32 values, so activations must not be rounded to it."""
    quantized: bool = False
    row_parts: tuple[str, ...] = ()
    """The parts with a value for each stored row."""
    column_parts: tuple[str, ...] = ()
    """The parts with a value for each input, which only a conditioned matrix has."""
    encode_kernel: str | None = None
    """A CPU kernel that does what `encode` does, straight into panels."""

    @property
    def selected(self) -> "WeightFormat":
        """The format that the config names when a matrix gets this one."""
        return FP32 if self.exact else self

    def condition(self, chunks: Chunks, input_sizes: Tensor | None) -> Parts:
        """The column parts of an LM head or an embedding table, from its rows."""
        return {}

    def encode(self, values: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        """From `[n, inputs]` to the codes, `[n, padded inputs]`, and those rows' parts."""
        return pad_inputs(values.to(self.dtype)), {}

    def decode(self, codes: Tensor, parts: Parts, rows: slice | Tensor, inputs: int) -> Tensor:
        """The fp32 `[n, inputs]` values of the stored `rows`."""
        return codes[:, :inputs].float()

    def multiply(self, x: Tensor, parts: Parts, times_codes: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` times the values, given the product with the bare codes."""
        return times_codes(x)

    def panel_codes(self, codes: Tensor) -> Tensor:
        """The codes as a panel holds them. It is its own inverse."""
        return codes


class _Int8(WeightFormat):
    """One scale a row. Each block of 64 inputs is first rotated by a Hadamard matrix, which leaves the product
    unchanged and spreads outliers.

    A conditioned matrix also has its mean row taken out and its columns balanced: most of an LM head's range is shared
    by all tokens and would swallow the precision. A row that is smaller as it stands, such as a padding token's zeros,
    keeps the mean, and says so by a scale that is not positive.
    """

    def condition(self, chunks: Chunks, input_sizes: Tensor | None) -> Parts:
        """The mean row, and what each column is divided by and its input multiplied by.

        The rounding error is proportional to the product of the two factors' norms, which is least when the divisor is
        the square root of the column's size over the input's. Unknown inputs count as large where columns are small.
        """
        mean = _column_means(chunks, Tensor.float)
        columns = _column_means(chunks, lambda chunk: _fp32_copy(chunk).sub_(mean).square_()).sqrt()
        if input_sizes is not None:
            relative = (input_sizes / input_sizes.mean()).nan_to_num(1)
            columns = (columns / relative.clamp(min=1 / 64)).sqrt()  # A tied table is also read at unused inputs.
        return {"columns": torch.where(columns > 0, columns, 1), "mean": mean}

    def encode(self, values: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        keeps_mean = None
        if "mean" in parts:
            values, mean = _fp32_copy(values).div_(parts["columns"]), parts["mean"] / parts["columns"]
            keeps_mean = 2 * (values @ mean) <= mean @ mean
            values.addr_(keeps_mean.float() - 1, mean)
        rotated = rotate(values.float())
        scales = torch.maximum(rotated.amax(1), -rotated.amin(1)) / 127
        if keeps_mean is not None:
            scales = torch.where(keeps_mean, -scales, scales.clamp(min=torch.finfo(torch.float32).tiny))
        rotated.mul_(torch.where(scales != 0, 1 / scales, 0)[:, None])
        return rotated.round_().to(self.dtype), {"scales": scales}

    def decode(self, codes: Tensor, parts: Parts, rows: slice | Tensor, inputs: int) -> Tensor:
        scales = parts["scales"][rows, None]
        values = rotate(codes.float() * scales)[:, :inputs]
        return values * parts["columns"] + parts["mean"] * (scales > 0) if "mean" in parts else values

    def multiply(self, x: Tensor, parts: Parts, times_codes: Callable[[Tensor], Tensor]) -> Tensor:
        scales = parts["scales"]
        if "mean" not in parts:
            return times_codes(rotate(x)).mul_(scales)
        return times_codes(rotate(x * parts["columns"])).mul_(scales).addr_(x @ parts["mean"], (scales > 0).float())

    def panel_codes(self, codes: Tensor) -> Tensor:
        return codes ^ -128  # Adds 128: x86's dot products take one factor unsigned.


FP32 = WeightFormat("fp32", torch.float32, 1, torch.float32, exact=True)
FP16 = WeightFormat("fp16", torch.float16, 1, torch.float16)
BF16 = WeightFormat("bf16", torch.bfloat16, 2, torch.bfloat16)
FP32_AS_BF16 = WeightFormat("fp32_as_bf16", torch.bfloat16, 2, torch.bfloat16, exact=True)
"""For an fp32 matrix whose values are all bf16 values: half the bytes to read, and the same results."""
INT8 = _Int8(
    "int8",
    torch.int8,
    lane=4,
    operand=torch.bfloat16,  # It holds every int8 value.
    gemv_rows=16,  # cuBLAS needs the codes widened first.
    quantized=True,
    row_parts=("scales",),
    column_parts=("columns", "mean"),
    encode_kernel="quantize_int8",
)
FORMATS = {each.name: each for each in (FP32, FP16, BF16, FP32_AS_BF16, INT8)}
BY_DTYPE = {each.dtype: each for each in (FP32, FP16, BF16, INT8)}
"""What the config's `dtype` selects."""


@dataclass(frozen=True)
class Precision:
    """Every format that a model runs in. Activations are fp32 in all of them."""

    weights: WeightFormat
    dtype: torch.dtype
    """Of the outputs and the cache, and what the small tensors are rounded to."""

    @classmethod
    def resolve(cls, requested: torch.dtype | None, own: torch.dtype, device: torch.device) -> "Precision":
        """`requested` is the config's `dtype`, and `own` the model's."""
        dtype = floating_dtype(requested, own, device)
        return cls(BY_DTYPE[requested or dtype], dtype)

    @property
    def exact_attention(self) -> bool:
        """If false, the weights or the cache are already so coarse that attention may multiply in bf16."""
        return self.dtype != torch.bfloat16 and not self.weights.quantized


def pad_inputs(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % BLOCK
    return F.pad(x, (0, missing)) if missing else x


def rotate(x: Tensor) -> Tensor:
    """Pads the last axis to whole blocks, and multiplies each by the Hadamard matrix, which is its own inverse."""
    x = pad_inputs(x)
    return (x.reshape(-1, BLOCK) @ _hadamard(x.device)).view(x.shape)


@cache
def _hadamard(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(matrix) < BLOCK:
            matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        return matrix / BLOCK**0.5


def _column_means(chunks: Chunks, term: Callable[[Tensor], Tensor]) -> Tensor:
    """The sums share one tensor: small ones between the chunks' temporaries would keep the heap from reusing those."""
    sums = None
    for index, chunk in enumerate(chunks):
        sums = chunk.new_empty(len(chunks), chunk.shape[1], dtype=torch.float32) if sums is None else sums
        sums[index] = term(chunk).sum(0)
    assert sums is not None
    return sums.sum(0) / chunks.rows


def _fp32_copy(values: Tensor) -> Tensor:
    """To work on in place. torch's arithmetic on mixed dtypes is several times slower than converting first."""
    return values.to(torch.float32, copy=True)
