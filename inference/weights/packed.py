"""A matrix in its stored format: fp32, fp16, bf16 or int8, in rows or in panels.

Rows: `[outputs, padded inputs]`, for torch and CUDA. A gated matrix has all its gate rows first.

Panels: `[panels, padded inputs / g, 32, g]`, for the CPU kernels, which read a panel of 32 outputs front to back.
`g` inputs make one 32-bit lane: 2 in bf16 and 4 in int8, as the dot-product instructions want them, else 1. int8 is
offset by 128 to be unsigned. A gated panel has 16 gate rows, then the 16 rows that they multiply.

int8 has one scale a row. Each block of 64 inputs is first turned by a Hadamard matrix, which leaves the product
unchanged and spreads outliers. A conditioned matrix, for LM heads and word tables, also has its mean row taken out and
its columns balanced: most of a head's range is common to all tokens and would swallow the precision. A row that
is smaller as it stands, such as a padding token's zeros, keeps the mean, and says so by a scale that is not positive.
"""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F

from ..runtime.huge_pages import Slabs

BLOCK = 64
PANEL = 32
_CHUNK = 1 << 18  # Elements converted at a time: they stay in cache, and no full-size temporary is made.


@cache
def _hadamard(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(matrix) < BLOCK:
            matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        return matrix / BLOCK**0.5


def rotate(x: torch.Tensor) -> torch.Tensor:
    """Pads the last axis to whole blocks and turns each. The turn is its own inverse."""
    x = _pad(x, 0, -x.shape[-1] % BLOCK)
    return (x.reshape(-1, BLOCK) @ _hadamard(x.device)).view(x.shape)


def _pad(x: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return F.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _group(dtype: torch.dtype) -> int:
    return {torch.bfloat16: 2, torch.int8: 4}.get(dtype, 1)


@dataclass(frozen=True)
class Weight:
    outputs: int
    """Of the layer; a gated matrix has twice as many rows."""
    inputs: int
    gated: bool
    exact: bool
    """It stands for fp32 values, so activations must not be rounded to its format."""
    data: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor | None
    columns: torch.Tensor | None
    mean: torch.Tensor | None

    @property
    def in_panels(self) -> bool:
        return self.data.dim() == 4

    @property
    def stored_rows(self) -> int:
        return len(self.data) * (PANEL if self.in_panels else 1)

    @property
    def nbytes(self) -> int:
        parts = self.data, self.bias, self.scales, self.columns, self.mean
        return sum(part.nbytes for part in parts if part is not None)

    def stored(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """Stored rows as `[n, padded inputs]`, in the stored dtype. A slice must lie on panel bounds."""
        if not self.in_panels:
            return self.data[rows]
        if isinstance(rows, slice):
            values = self.data[rows.start // PANEL : rows.stop // PANEL].transpose(1, 2).flatten(0, 1).flatten(1)
        else:
            values = self.data[rows // PANEL, :, rows % PANEL].flatten(1)
        return values ^ -128 if values.dtype == torch.int8 else values

    def gather(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """The values that stored rows stand for, as fp32 `[n, inputs]`."""
        values = self.stored(rows).float()
        if self.scales is not None:
            values = rotate(values * self.scales[rows, None])
        values = values[:, : self.inputs]
        if self.columns is None or self.mean is None or self.scales is None:
            return values
        return values * self.columns + self.mean * (self.scales[rows, None] > 0)

    def in_layer_order(self, values: torch.Tensor) -> torch.Tensor:
        """Reorders a last axis that follows the stored rows: padding goes, and gate rows come first."""
        if not (self.gated and self.in_panels):
            return values[..., : self.outputs * (1 + self.gated)]
        halves = values.unflatten(-1, (-1, 2, PANEL // 2)).transpose(-3, -2).flatten(-2)
        return halves[..., : self.outputs].flatten(-2)

    def chunks(self) -> list[slice]:
        return _chunks(self.stored_rows, self.inputs, self.data.device)

    def unpack(self, dtype: torch.dtype) -> torch.Tensor:
        """A new `[rows, inputs]` matrix in the layer's order."""
        matrix = torch.empty(self.stored_rows, self.inputs, dtype=dtype, device=self.data.device)
        for rows in self.chunks():
            matrix[rows] = self.gather(rows)
        return self.in_layer_order(matrix.T).T.contiguous()


def _chunks(rows: int, inputs: int, device: torch.device) -> list[slice]:
    step = max(1, (_CHUNK if device.type == "cpu" else _CHUNK << 6) // inputs // PANEL) * PANEL
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def pack(
    matrix: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
    slabs: Slabs | None,
    *,
    gated: bool = False,
    conditioned: bool = False,
    input_sizes: torch.Tensor | None = None,
) -> Weight:
    """Stores `matrix`, `[rows, inputs]` with any strides: in panels taken from `slabs`, or without them in rows.

    `input_sizes`, the typical magnitude of each input, makes a conditioned int8 matrix more accurate.
    """
    outputs, inputs = len(matrix) // (1 + gated), matrix.shape[1]
    width = inputs + -inputs % BLOCK
    exact = dtype == torch.float32
    if exact and slabs is not None and _holds_only_bf16(matrix):
        dtype = torch.bfloat16
    if slabs is None:
        data = torch.empty(len(matrix), width, dtype=dtype, device=device)
    else:
        if gated:
            matrix, bias = _interleave(matrix), None if bias is None else _interleave(bias[:, None])[:, 0]
        data = slabs.take((-(-len(matrix) // PANEL), width // _group(dtype), PANEL, _group(dtype)), dtype)
    rows = data.numel() // width
    quantized = dtype == torch.int8
    scales = torch.empty(rows, dtype=torch.float32, device=device) if quantized else None
    mean, columns = _condition(matrix, input_sizes, device) if quantized and conditioned else (None, None)
    for part in _chunks(rows, inputs, device):
        values = matrix[part].to(device)
        values, whole = _pad(values, part.stop - part.start - len(values), 0), None
        if mean is not None and columns is not None:
            values, whole = _centre(values / columns, mean / columns)
        values = _pad(values, 0, width - inputs)
        if scales is not None:
            values, scales[part] = _quantize(values.float(), whole)
        _store(data, part, values.to(dtype, memory_format=torch.contiguous_format))
    if bias is not None:
        bias = F.pad(bias.to(device, torch.float32), (0, rows - len(bias)))
    return Weight(outputs, inputs, gated, exact, data, bias, scales, columns, mean)


def _holds_only_bf16(matrix: torch.Tensor) -> bool:
    """Most recent checkpoints were saved in bf16; storing them so loses nothing and halves the bytes to read."""
    parts = (matrix[rows] for rows in _chunks(len(matrix), matrix.shape[1], matrix.device))
    return matrix.dtype == torch.bfloat16 or all(torch.equal(part, part.bfloat16().to(part.dtype)) for part in parts)


def _interleave(matrix: torch.Tensor) -> torch.Tensor:
    halves = matrix.unflatten(0, (2, -1))
    halves = _pad(halves, -halves.shape[1] % (PANEL // 2), 0)
    return halves.unflatten(1, (-1, PANEL // 2)).transpose(0, 1).flatten(0, 2)


def _condition(
    matrix: torch.Tensor, input_sizes: torch.Tensor | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean row, and what each column is divided by and its input multiplied by.

    The rounding error is proportional to the product of the two factors' norms, which is least when the divisor is
    the square root of the column's size over the input's. Unknown inputs count as loud where their columns are quiet.
    """
    parts = _chunks(len(matrix), matrix.shape[1], device)
    mean = torch.stack([matrix[rows].to(device).float().sum(0) for rows in parts]).sum(0) / len(matrix)
    squares = torch.stack([(matrix[rows].to(device) - mean).square_().sum(0) for rows in parts]).sum(0)
    columns = (squares / len(matrix)).sqrt()
    if input_sizes is not None:
        relative = (input_sizes / input_sizes.mean()).nan_to_num(1)
        columns = (columns / relative.clamp(min=1 / 64)).sqrt()  # A tied table is also read at unused inputs.
    return mean, torch.where(columns > 0, columns, 1)


def _centre(rows: torch.Tensor, mean: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes the mean out of the rows that this makes smaller, and says which are left whole."""
    whole = 2 * (rows @ mean) <= mean @ mean
    return rows.addr_(whole.float() - 1, mean), whole


def _quantize(values: torch.Tensor, whole: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    turned = rotate(values)
    scales = torch.maximum(turned.amax(1), -turned.amin(1)) / 127
    if whole is not None:
        scales = torch.where(whole, -scales, scales.clamp(min=torch.finfo(torch.float32).tiny))
    return turned.mul_(torch.where(scales != 0, 1 / scales, 0)[:, None]).round_(), scales


def _store(data: torch.Tensor, rows: slice, values: torch.Tensor) -> None:
    if data.dim() == 2:
        data[rows] = values
        return
    panels = data[rows.start // PANEL : rows.stop // PANEL]
    if data.dtype == torch.int8:
        values = values ^ -128
    if data.shape[3] > 1:  # Moving whole lanes is several times faster than moving their parts.
        panels, values = panels.view(torch.int32), values.contiguous().view(torch.int32)
    panels[..., 0] = values.unflatten(0, (-1, PANEL)).transpose(1, 2)
