"""The groupwise formats, which hold the codes of a quantized checkpoint as they are. Their kernels are in
csrc/inference/cpu/groupwise.h and cuda/weight_rows.cuh, and params/groupwise.h describes the bytes.

A weight is its row's scale times `group scale * level + group offset`. The row's scale is a power of two, which brings
the groups' scales and offsets into the range of fp16.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import BLOCK, Parts, WeightFormat, pad_inputs
from .prequantized import FP4_LEVELS, IQ4_LEVELS, Groups, Scheme, in_input_order
from .quantized import pack_nibbles, unpack_nibbles

_MAX_RUN = 32  # A run of codes has at most this many inputs, so that one word holds their high bits.
_MAX_EXPONENT = 14  # No weight of a scaled row exceeds 2 ** 14, so a GPU can multiply in fp16.


@dataclass(frozen=True)
class GroupwiseFormat(WeightFormat):
    scheme: Scheme = field(kw_only=True)

    @property
    def kernel(self) -> str:
        return "groupwise"

    @property
    def variant(self) -> int:
        return VARIANTS.index(self)

    @property
    def _code_bytes(self) -> int:
        """The bytes of one block's codes."""
        return BLOCK * self.scheme.bits // 8

    @property
    def _block_bytes(self) -> int:
        return self._code_bytes + 2 * BLOCK // self.scheme.group * (1 + self.scheme.has_offsets)

    def row_size(self, inputs: int) -> int:
        return -(-inputs // BLOCK) * self._block_bytes

    def holds(self, source: Scheme, inputs: int) -> bool:
        """Return whether this format represents every weight of a matrix with that scheme and row length."""
        own, (lowest, highest) = self.scheme, source.level_range
        fits_range = own.level_range[0] <= lowest and highest <= own.level_range[1]
        return (
            (source.group >= inputs or source.group % own.group == 0)
            and source.has_offsets <= own.has_offsets
            and (fits_range if own.table is None else source.table == own.table)
        )

    def encode_groups(self, groups: Groups, source: Scheme, columns: range) -> tuple[Tensor, Tensor]:
        """Store some `columns` of rows with the scheme `source`. Return the rows' bytes and their scales."""
        own, codes = self.scheme, groups.codes[:, columns.start : columns.stop]
        if (source.bits, source.table) != (own.bits, own.table):
            codes = source.levels(codes).view(torch.uint8) + (1 << own.bits - 1)
        if missing := -len(columns) % BLOCK:  # The padding's inputs are 0, so its codes do not matter.
            codes = F.pad(codes, (0, missing))
        starts = torch.arange(columns.start, columns.start + codes.shape[1], own.group, device=codes.device)
        source_groups = starts.clamp_(max=columns.stop - 1) // source.group
        scales = groups.scales.index_select(1, source_groups)
        offsets = torch.zeros_like(scales) if groups.offsets is None else groups.offsets.index_select(1, source_groups)
        largest = (scales.abs() * (1 << own.bits - 1 if own.table is None else 128) + offsets.abs()).amax(1)
        row_scales = (largest.frexp().exponent - _MAX_EXPONENT).clamp_(min=-126).float().exp2_()
        terms = [scales, offsets][: 1 + own.has_offsets]
        halves = [(term / row_scales[:, None]).half().unflatten(1, (-1, BLOCK // own.group)) for term in terms]
        blocks = self._pack_codes(codes).view(len(codes), -1, self._code_bytes), torch.cat(halves, 2).view(torch.uint8)
        return torch.cat(blocks, 2).flatten(1), row_scales

    def decode_groups(self, stored: Tensor) -> Groups:
        """Return the groups of whole padded rows, without the rows' scales."""
        blocks = stored.unflatten(1, (-1, self._block_bytes))
        halves = blocks[..., self._code_bytes :].contiguous().view(torch.float16).float()
        terms = (term.flatten(1) for term in halves.chunk(1 + self.scheme.has_offsets, 2))
        return Groups(self._unpack_codes(blocks[..., : self._code_bytes]).view(len(stored), -1), *terms)

    def widen(self, codes: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
        return self.decode_groups(codes).dequantize(self.scheme)[:, :inputs].to(dtype)

    def decode(self, codes: Tensor, parts: Parts, rows: slice | Tensor, inputs: int) -> Tensor:
        values = self.widen(codes, inputs, torch.float32) * parts["scales"][rows, None]
        return in_input_order(values, parts.get("order"))

    def multiply(self, x: Tensor, parts: Parts, multiply_codes: Callable[[Tensor], Tensor]) -> Tensor:
        x = x.index_select(-1, parts["order"]) if "order" in parts else x
        return multiply_codes(pad_inputs(x)).mul_(parts["scales"])

    def _pack_codes(self, codes: Tensor) -> Tensor:
        high_bits = self.scheme.bits - 4
        if self.scheme.bits in (4, 8):
            return pack_nibbles(codes) if self.scheme.bits == 4 else codes.contiguous()
        runs = codes.reshape(-1, _MAX_RUN // high_bits)
        quads = (runs >> 4).view(torch.int32)
        high = (quads << torch.arange(0, 8, high_bits, dtype=torch.int32, device=codes.device)).sum(
            1, keepdim=True, dtype=torch.int32
        )
        return torch.cat([pack_nibbles(runs & 15), high.view(torch.uint8)], 1)

    def _unpack_codes(self, packed: Tensor) -> Tensor:
        high_bits = self.scheme.bits - 4
        if self.scheme.bits in (4, 8):
            return unpack_nibbles(packed.flatten(1)) if self.scheme.bits == 4 else packed.contiguous()
        runs = packed.reshape(-1, _MAX_RUN // high_bits // 2 + 4)
        shifts = torch.arange(0, 8, high_bits, dtype=torch.int32, device=packed.device)
        high = (runs[:, -4:].contiguous().view(torch.int32) >> shifts).bitwise_and_(0x01010101 * ((1 << high_bits) - 1))
        return unpack_nibbles(runs[:, :-4]).bitwise_or_((high << 4).view(torch.uint8))


def _format(name: str, *scheme: int, offsets: bool = False, table: tuple[int, ...] | None = None) -> GroupwiseFormat:
    bits, group = scheme
    return GroupwiseFormat(
        name, torch.uint8, 4, torch.float16, quantized=True, scheme=Scheme(name, bits, group, offsets, table)
    )


VARIANTS = (
    _format("q4_g32", 4, 32),
    _format("iq4_g32", 4, 32, table=IQ4_LEVELS),
    _format("fp4_g32", 4, 32, table=FP4_LEVELS),
    _format("q4_g64_offset", 4, 64, offsets=True),
    _format("q4_g32_offset", 4, 32, offsets=True),
    _format("q4_g16_offset", 4, 16, offsets=True),
    _format("q5_g32_offset", 5, 32, offsets=True),
    _format("q6_g16", 6, 16),
    _format("q6_g16_offset", 6, 16, offsets=True),
    _format("q8_g32", 8, 32),
    _format("q8_g16_offset", 8, 16, offsets=True),
)
"""From the smallest to the largest, as in params/groupwise.h."""

GROUPWISE = _format("groupwise", 8, 32)
"""Stands for a whole model in which each matrix has the variant that holds its codes."""
