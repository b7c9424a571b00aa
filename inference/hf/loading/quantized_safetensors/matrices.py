"""The kinds of quantized matrix that safetensors checkpoints hold: integers, 8-bit floats and 4-bit floats."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ....weights.prequantized import FP4_LEVELS, Groups, QuantizedMatrix, Scheme, round_to_8_bits
from .bits import unpack

ReadRows = Callable[[slice], Tensor]
"""Returns the given rows of a matrix, which it reads from the file."""
FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
ROUNDED_GROUP = 32
"""The number of inputs that share a scale when weights are rounded to 8-bit integers."""


class BlockGrid:
    """A value, such as a scale, for each block of a matrix. A block may be the whole matrix, a row, a group of a row's
    inputs or a tile. The last blocks of both axes may be partial."""

    def __init__(self, values: Tensor, shape: tuple[int, int], stated_sizes: Iterable[tuple[int, int]] = ()) -> None:
        """`stated_sizes` are the heights and widths that the config names, since partial blocks make them ambiguous."""
        if values.dim() > 2 or not values.numel():
            raise ValueError(f"its scales have the shape {list(values.shape)}")
        self.values = values if values.dim() == 2 else values.reshape(-1, 1)
        self.shape, stated = shape, list(stated_sizes)
        self.height, self.width = (
            _block_size(shape[axis], self.values.shape[axis], [size[axis] for size in stated]) for axis in (0, 1)
        )

    def __getitem__(self, rows: slice) -> Tensor:
        """Return the fp32 `[rows, blocks]` values. Bytes are exponents, as in the MX formats."""
        first, skipped = divmod(rows.start, self.height)
        values = self.values[first : -(-rows.stop // self.height)].float()
        if self.values.dtype == torch.uint8:
            values = values.sub_(127).exp2_()
        if self.height == 1:
            return values
        return values[torch.arange(skipped, skipped + rows.stop - rows.start, device="cpu") // self.height]


def _block_size(length: int, blocks: int, stated: list[int]) -> int:
    size = next((size for size in [*stated, length // blocks] if size > 0 and -(-length // size) == blocks), None)
    if size is None or (size not in stated and length % size):
        raise ValueError(f"it has {blocks} scales along an axis of {length}, which fits no block size of its config")
    return min(size, length)


class IntegerMatrix(QuantizedMatrix):
    """`weight = scale * (code - zero point)`, with unsigned codes and zero points."""

    def __init__(
        self, name: str, bits: int, codes: ReadRows, scales: BlockGrid, zeros: ReadRows | None, g_idx: Tensor | None
    ) -> None:
        """Without `zeros`, every zero point is the middle code. `g_idx` has each input's group, if the file says."""
        self._codes, self._scales, self._middle = codes, scales, 1 << bits - 1
        is_symmetric = zeros is None or bool((zeros(slice(0, scales.shape[0])) == self._middle).all())
        self._zeros = None if is_symmetric else zeros
        order = None if g_idx is None else _input_order(g_idx, scales.width)
        super().__init__(Scheme(name, bits, scales.width, has_offsets=not is_symmetric), scales.shape, order)

    def groups(self, rows: slice) -> Groups:
        codes, scales = self._codes(rows)[:, : self.shape[1]], self._scales[rows]
        if self.order is not None:
            codes = codes.gather(1, self.order.expand(len(codes), -1))
        offsets = None if self._zeros is None else (self._middle - self._zeros(rows).float()) * scales
        return Groups(codes, scales, offsets)


def _input_order(g_idx: Tensor, group: int) -> Tensor | None:
    """Return the inputs sorted by their groups, or None if they already are."""
    consecutive = torch.arange(len(g_idx), dtype=g_idx.dtype, device="cpu") // group
    if torch.equal(g_idx, consecutive):
        return None
    groups, order = g_idx.sort(stable=True)
    if not torch.equal(groups, consecutive):
        raise ValueError(f"its g_idx does not put {group} inputs in each group")
    return order


class Fp8Matrix(QuantizedMatrix):
    """`weight = scale * value`. Our kernels multiply integers, so the codes are rounded; indexing is exact."""

    def __init__(self, values: Tensor, scales: BlockGrid) -> None:
        super().__init__(Scheme("FP8", 8, ROUNDED_GROUP), scales.shape)
        self._bytes, self._scales = values.view(torch.uint8), scales
        self._table = torch.arange(256, dtype=torch.uint8, device="cpu").view(values.dtype).float()

    def groups(self, rows: slice) -> Groups:
        if self._scales.width % ROUNDED_GROUP and self._scales.width < self.shape[1]:
            return round_to_8_bits(self[rows], ROUNDED_GROUP)
        codes, steps, _ = round_to_8_bits(self._widened(rows), ROUNDED_GROUP, power_of_two=True)
        blocks = torch.arange(0, self.shape[1], ROUNDED_GROUP, device="cpu") // self._scales.width
        return Groups(codes, steps * self._scales[rows][:, blocks])

    def __getitem__(self, rows: slice) -> Tensor:
        scales = self._scales[rows].repeat_interleave(self._scales.width, 1)
        return self._widened(rows).mul_(scales[:, : self.shape[1]])

    def _widened(self, rows: slice) -> Tensor:
        """Return the values in fp32. A table is several times faster than torch's cast."""
        return self._table.index_select(0, self._bytes[rows].flatten().int()).view(-1, self.shape[1])


class Fp4Matrix(QuantizedMatrix):
    """`weight = scale / divisor * value`, with two 4-bit floats in each byte. Only NVFP4 has a `divisor`."""

    def __init__(self, packed: Tensor, scales: Tensor, divisor: float | None = None) -> None:
        shape = len(packed), 2 * packed.shape[1]
        name, group = ("MXFP4", 32) if divisor is None else ("NVFP4", 16)
        if scales.shape != (needed := (shape[0], -(-shape[1] // group))):
            raise ValueError(f"its scales have the shape {list(scales.shape)}, but {name} needs {list(needed)}")
        super().__init__(Scheme(name, 4, group, table=FP4_LEVELS), shape)
        self._packed, self._scales = packed, BlockGrid(scales, shape, [(1, group)])
        self._divisor = 2 * (1 if divisor is None else divisor)  # The levels are twice the values.

    def groups(self, rows: slice) -> Groups:
        return Groups(unpack(self._packed[rows], 4), self._scales[rows] / self._divisor)
