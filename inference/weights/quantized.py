"""The int8 and int4 formats. Their kernels are in csrc/inference/cpu/formats.h and nibbles.h, and cuda/weight_rows.cuh.

Each block of 64 inputs is first rotated by a Hadamard matrix, which leaves the product unchanged and spreads outliers.
Before that, columns may be balanced: each is divided by a factor that its input is then multiplied by.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import BLOCK, Chunks, Parts, WeightFormat, pad_inputs

LEVELS = -53, -41, -32, -25, -18, -12, -6, 0, 5, 11, 17, 23, 30, 39, 49, 63
"""The int4 codebook: the best levels for 64 normal values whose largest is positive. The levels fit in 7 bits."""
_MAX_BLOCK_SCALE = 112  # Before the search, which may raise it by an eighth.
_SCALE_CANDIDATES = range(28, 37)  # In 32nds of the scale that puts a block's largest value on the last level.
# The floor on an input's or a column's size, relative to the mean. An input that is never active in calibration may
# matter on other text.
_MIN_RELATIVE_SIZE = 1 / 64


class _Int8(WeightFormat):
    """int8 with one scale per row.

    A mean-centered matrix has its mean row subtracted: most of an LM head's range is shared by all tokens and would
    use up the precision. A row that is smaller without the subtraction, such as a padding token's zeros, is left as it
    is, and is marked by a scale that is not positive.
    """

    def column_parts(self, chunks: Chunks, mean_centered: bool, input_sizes: Tensor | None) -> Parts:
        """Compute the mean row and the column scales: each column is divided by its scale, and its input multiplied.
        Without `input_sizes`, a mean_centered matrix assumes that the inputs are large where the columns are small."""
        if not mean_centered:
            if input_sizes is None:
                return {}
            sizes = _column_means(chunks, lambda chunk: F.normalize(chunk.float()).square_().nan_to_num_()).sqrt()
            return {"columns": _balance(_relative(sizes), input_sizes)}
        mean = _column_means(chunks, Tensor.float)
        columns = _column_means(chunks, lambda chunk: _fp32_copy(chunk).sub_(mean).square_()).sqrt()
        if input_sizes is not None:
            columns = _balance(columns, input_sizes)
        return {"columns": torch.where(columns > 0, columns, 1), "mean": mean}

    def encode(self, values: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        integers, scales = _scale_rows(values, parts, 127)
        return integers.to(self.dtype), {"scales": scales}

    def decode(self, codes: Tensor, parts: Parts, rows: slice | Tensor, inputs: int) -> Tensor:
        scales = parts["scales"][rows, None]
        values = rotate(self.widen(codes, inputs + -inputs % BLOCK, torch.float32) * scales)[:, :inputs]
        values = values * parts["columns"] if "columns" in parts else values
        return values + parts["mean"] * (scales > 0) if "mean" in parts else values

    def multiply(self, x: Tensor, parts: Parts, multiply_codes: Callable[[Tensor], Tensor]) -> Tensor:
        scales = parts["scales"]
        result = multiply_codes(rotate(x * parts["columns"] if "columns" in parts else x)).mul_(scales)
        return result.addr_(x @ parts["mean"], (scales > 0).float()) if "mean" in parts else result

    def to_panel(self, codes: Tensor) -> Tensor:
        return codes ^ -128  # Adds 128: x86's dot products take one factor unsigned.


class _SplitInt8(_Int8):
    """int8 for an LM head. A panel stores all the high nibbles first, so a greedy step reads few of the low ones."""

    @property
    def selected(self) -> WeightFormat:
        return INT8

    def to_panel(self, codes: Tensor) -> Tensor:
        unsigned = (codes ^ -128).view(torch.uint8)
        return torch.cat([pack_nibbles(unsigned >> 4), pack_nibbles(unsigned & 15)], 1).view(self.dtype)

    def from_panel(self, panel_codes: Tensor) -> Tensor:
        high, low = map(unpack_nibbles, panel_codes.view(torch.uint8).chunk(2, 1))
        return (high << 4 | low).view(self.dtype) ^ -128


class _Int4(_Int8):
    """int4: a weight is its row's scale, times its block's scale, times one of 16 levels. A row of codes has a signed
    byte per block scale, zero padding to a multiple of 8 bytes, and then the level indices. It has no mean row."""

    def row_size(self, inputs: int) -> int:
        blocks = -(-inputs // BLOCK)
        return blocks + -blocks % 8 + blocks * BLOCK // 2

    def encode(self, values: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        """Quantize, searching for each block's scale in integers that fp32 holds exactly, so all back ends agree."""
        integers, scales = _scale_rows(values, parts, LEVELS[-1] * _MAX_BLOCK_SCALE)
        x = integers.view(len(values), -1, BLOCK)
        low, high = x.aminmax(dim=2, keepdim=True)
        signs, peaks = torch.where(high >= -low, 1.0, -1.0), torch.maximum(high, -low)
        x *= signs
        nearest_index, nearest_level = _nearest_level_tables(x.device)

        def look_up(table: Tensor, scale: Tensor) -> Tensor:
            halves = (x / (scale / 2)).ceil_().clamp_(-128, 127).add_(128)
            return table.index_select(0, halves.int().flatten()).view(x.shape)

        candidates = torch.stack(
            [(peaks * step + LEVELS[-1] * 16) // (LEVELS[-1] * 32) for step in _SCALE_CANDIDATES]
        ).clamp_(min=1)
        errors = [
            look_up(nearest_level, scale).mul_(scale).sub_(x).square_().sum(2, keepdim=True) for scale in candidates
        ]
        best = candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
        return _int4_rows((signs * best)[..., 0], look_up(nearest_index, best).flatten(1)), {"scales": scales}

    def widen(self, codes: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
        """Decode the levels and apply the block scales. `inputs` must be a multiple of `BLOCK`."""
        indices = unpack_nibbles(codes[:, -inputs // 2 :]).int().flatten()
        levels = _levels(codes.device).index_select(0, indices).view(len(codes), inputs // BLOCK, BLOCK)
        return levels.mul_(codes[:, : inputs // BLOCK, None].view(torch.int8)).flatten(1).to(dtype)

    def to_panel(self, codes: Tensor) -> Tensor:
        return codes


# fp16 holds every int8 value, and every GPU's tensor cores take it.
INT8 = _Int8("int8", torch.int8, 4, torch.float16, quantized=True)
SPLIT_INT8 = _SplitInt8("int8_split", torch.int8, 4, torch.float16, quantized=True)
INT4 = _Int4("int4", torch.uint8, 4, torch.float16, quantized=True)


def int4_codes(block_scales: Tensor, levels: Tensor) -> Tensor:
    """Return the rows of codes for `[rows, blocks]` scales and `[rows, inputs]` values of `LEVELS`."""
    nearest_index, _ = _nearest_level_tables(levels.device)
    indices = nearest_index.index_select(0, levels.int().mul_(2).add_(128).flatten())
    return _int4_rows(block_scales, indices.view(levels.shape))


def _int4_rows(block_scales: Tensor, indices: Tensor) -> Tensor:
    header = F.pad(block_scales.to(torch.int8), (0, -block_scales.shape[1] % 8)).view(torch.uint8)
    return torch.cat([header, pack_nibbles(indices)], 1)


def _scale_rows(values: Tensor, parts: Parts, largest: int) -> tuple[Tensor, Tensor]:
    """Balance, centre and rotate the rows. Return them as fp32 integers up to `largest`, with their scales."""
    keeps_mean = None
    if "columns" in parts:
        values = _fp32_copy(values).div_(parts["columns"])
    if "mean" in parts:
        mean = parts["mean"] / parts["columns"]
        keeps_mean = 2 * (values @ mean) <= mean @ mean
        values.addr_(keeps_mean.float() - 1, mean)
    rotated = rotate(values.float())
    scales = torch.maximum(rotated.amax(1), -rotated.amin(1)) / largest
    if keeps_mean is not None:
        scales = torch.where(keeps_mean, -scales, scales.clamp(min=torch.finfo(torch.float32).tiny))
    return rotated.mul_(torch.where(scales != 0, 1 / scales, 0)[:, None]).round_().nan_to_num_(0, 0, 0), scales


def _balance(sizes: Tensor, input_sizes: Tensor) -> Tensor:
    """Return the column scales that minimise the rounding error.

    A block's error is proportional to the product of the weights' and the inputs' norms, which is smallest when each
    column is divided by `sqrt(column size / input size)`. The blocks are then equalised, since a row's blocks share one
    scale, whereas each block of activations has its own.
    """
    columns = (sizes / _relative(input_sizes)).sqrt()
    blocks = pad_inputs((sizes / columns).nan_to_num(0)).view(-1, BLOCK).norm(dim=1)
    return columns * _relative(blocks).repeat_interleave(BLOCK)[: len(columns)]


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.mean()).nan_to_num(1).clamp(min=_MIN_RELATIVE_SIZE)


def pack_nibbles(values: Tensor) -> Tensor:
    """Pack each 8 values into 4 bytes, the first four in the low nibbles, so one mask extracts a dot product's lane."""
    words = values.flatten().view(torch.int64)
    return (words >> 28).bitwise_or_(words).to(torch.int32).view(torch.uint8).view(len(values), -1)


def unpack_nibbles(packed: Tensor) -> Tensor:
    lanes = packed.contiguous().view(torch.int32)
    return torch.stack([lanes, lanes >> 4], 2).bitwise_and_(0x0F0F0F0F).view(torch.uint8).flatten(1)


@cache
def _levels(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(LEVELS, dtype=torch.float32, device=device)


def _nearest_level_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return lookup tables of the nearest level's index and value, for each multiple of 0.5 from -64 up."""
    levels = _levels(device)
    indices = torch.bucketize(torch.arange(-128, 128, device=device), levels[1:] + levels[:-1])
    return indices.to(torch.uint8), levels[indices]


def rotate(x: Tensor) -> Tensor:
    """Pad the last axis to whole blocks, and multiply each by the Hadamard matrix, which is its own inverse."""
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
    """Return the column means of `term(chunk)` over all rows. The per-chunk sums share one tensor, because small
    allocations between the chunks' temporaries would keep the heap from reusing those."""
    sums = None
    for index, chunk in enumerate(chunks):
        sums = chunk.new_empty(len(chunks), chunk.shape[1], dtype=torch.float32) if sums is None else sums
        sums[index] = term(chunk).sum(0)
    assert sums is not None
    return sums.sum(0) / chunks.rows


def _fp32_copy(values: Tensor) -> Tensor:
    """Return an fp32 copy to modify in place. In torch that is several times faster than mixed-dtype arithmetic."""
    return values.to(torch.float32, copy=True)
