"""Unpacks ggml's quantized types. A row is a sequence of blocks, whose fields are those of ggml-common.h."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....weights.prequantized import FP4_LEVELS, IQ4_LEVELS, Groups, Scheme

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_EVERY_BYTE = 0x0101010101010101
_BITS_AS_BYTES = torch.tensor([[byte >> bit & 1 for bit in range(8)] for byte in range(256)], device="cpu").byte()


class BlockType(NamedTuple):
    scheme: Scheme
    field_bytes: tuple[int, ...]
    unpack_fields: Callable[..., Groups]
    """Takes each field as uint8 `[blocks, bytes]`, and returns a row of `Groups` for each block."""

    def unpack(self, rows: Tensor) -> Groups:
        """Unpack uint8 `[rows, bytes]`."""
        fields = rows.reshape(-1, sum(self.field_bytes)).split_with_sizes(self.field_bytes, 1)
        groups = self.unpack_fields(*(field.clone(memory_format=torch.contiguous_format) for field in fields))
        return Groups(*(part.view(len(rows), -1) for part in groups if part is not None))


def _bit_fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into values of `bits`. Each `run` of bytes has its first values in its lowest bits."""
    word = torch.int64 if run % 8 == 0 else torch.uint8  # Shifting eight bytes at once is several times faster.
    words = packed.view(word).view(len(packed), -1, run // word.itemsize)
    mask = ((1 << bits) - 1) * (_EVERY_BYTE if word is torch.int64 else 1)
    values = torch.stack([words >> shift if shift else words for shift in range(0, 8, bits)], 2)
    return values.bitwise_and_(mask).flatten(1).view(torch.uint8)


def _join(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    return low.add_(high, alpha=1 << low_bits)


def _half(field: Tensor) -> Tensor:
    return field.view(torch.float16).float()


def _with_minimums(codes: Tensor, bits: int, scales: Tensor, minimums: Tensor) -> Groups:
    """Return the groups of `scale * code + minimum`. Our levels are centered on zero, which moves the offset."""
    return Groups(codes, scales, minimums.add_(scales, alpha=1 << bits - 1))


def _q8_0(scale: Tensor, levels: Tensor) -> Groups:
    return Groups(levels.bitwise_xor_(128), _half(scale))


def _q4_0(scale: Tensor, nibbles: Tensor) -> Groups:
    return Groups(_bit_fields(nibbles, 4, 16), _half(scale))


def _q4_1(scale: Tensor, minimum: Tensor, nibbles: Tensor) -> Groups:
    return _with_minimums(_bit_fields(nibbles, 4, 16), 4, _half(scale), _half(minimum))


def _q5_0(scale: Tensor, fifth_bits: Tensor, nibbles: Tensor) -> Groups:
    high = _BITS_AS_BYTES.view(torch.int64).flatten().index_select(0, fifth_bits.flatten().int()).view(torch.uint8)
    return Groups(_join(_bit_fields(nibbles, 4, 16), high.view(-1, 32), 4), _half(scale))


def _q5_1(scale: Tensor, minimum: Tensor, fifth_bits: Tensor, nibbles: Tensor) -> Groups:
    codes, scales, _ = _q5_0(scale, fifth_bits, nibbles)
    return _with_minimums(codes, 5, scales, _half(minimum))


def _q2_k(terms: Tensor, pairs: Tensor, scale: Tensor, minimum: Tensor) -> Groups:
    return _with_minimums(_bit_fields(pairs, 2, 32), 2, _half(scale) * (terms & 15), -_half(minimum) * (terms >> 4))


def _q3_k(third_bits: Tensor, pairs: Tensor, scales_low: Tensor, scales_high: Tensor, scale: Tensor) -> Groups:
    scales = _join(_bit_fields(scales_low, 4, 8), _bit_fields(scales_high, 2, 4), 4).float() - 32
    return Groups(_join(_bit_fields(pairs, 2, 32), _bit_fields(third_bits, 1, 32), 2), _half(scale) * scales)


def _k_groups(codes: Tensor, bits: int, scale: Tensor, minimum: Tensor, first: Tensor, last: Tensor) -> Groups:
    """Read the eight 6-bit scales and minimums of Q4_K and Q5_K. The low six bits of `first` are four scales and four
    minimums. The other four of each have their low nibbles in `last`, and their high bits at the top of `first`."""
    others = _join(torch.cat([last & 15, last >> 4], 1), first >> 6, 4)
    scales, minimums = torch.cat([(first & 63).view(-1, 2, 4), others.view(-1, 2, 4)], 2).unbind(1)
    return _with_minimums(codes, bits, _half(scale) * scales, -_half(minimum) * minimums)


def _q4_k(scale: Tensor, minimum: Tensor, first: Tensor, last: Tensor, nibbles: Tensor) -> Groups:
    return _k_groups(_bit_fields(nibbles, 4, 32), 4, scale, minimum, first, last)


def _q5_k(scale: Tensor, minimum: Tensor, first: Tensor, last: Tensor, fifth_bits: Tensor, nibbles: Tensor) -> Groups:
    codes = _join(_bit_fields(nibbles, 4, 32), _bit_fields(fifth_bits, 1, 32), 4)
    return _k_groups(codes, 5, scale, minimum, first, last)


def _q6_k(nibbles: Tensor, pairs: Tensor, scales: Tensor, scale: Tensor) -> Groups:
    codes = _join(_bit_fields(nibbles, 4, 64), _bit_fields(pairs, 2, 32), 4)
    return Groups(codes, _half(scale) * scales.view(torch.int8))


def _iq4_xs(scale: Tensor, scales_high: Tensor, scales_low: Tensor, nibbles: Tensor) -> Groups:
    scales = _join(_bit_fields(scales_low, 4, 1), _bit_fields(scales_high, 2, 1), 4).float() - 32
    return Groups(_bit_fields(nibbles, 4, 16), _half(scale) * scales)


def _mxfp4(exponent: Tensor, nibbles: Tensor) -> Groups:
    # The exponent's bias is 127, and the table holds twice the values.
    return Groups(_bit_fields(nibbles, 4, 16), (exponent.float() - 128).exp2_())


BLOCK_TYPES = {
    block_type.scheme.name: block_type
    for block_type in (
        BlockType(Scheme("Q8_0", 8, 32), (2, 32), _q8_0),
        BlockType(Scheme("Q4_0", 4, 32), (2, 16), _q4_0),
        BlockType(Scheme("Q4_1", 4, 32, has_offsets=True), (2, 2, 16), _q4_1),
        BlockType(Scheme("Q5_0", 5, 32), (2, 4, 16), _q5_0),
        BlockType(Scheme("Q5_1", 5, 32, has_offsets=True), (2, 2, 4, 16), _q5_1),
        BlockType(Scheme("Q2_K", 2, 16, has_offsets=True), (16, 64, 2, 2), _q2_k),
        BlockType(Scheme("Q3_K", 3, 16), (32, 64, 8, 4, 2), _q3_k),
        BlockType(Scheme("Q4_K", 4, 32, has_offsets=True), (2, 2, 8, 4, 128), _q4_k),
        BlockType(Scheme("Q5_K", 5, 32, has_offsets=True), (2, 2, 8, 4, 32, 128), _q5_k),
        BlockType(Scheme("Q6_K", 6, 16), (128, 64, 16, 2), _q6_k),
        BlockType(Scheme("IQ4_NL", 4, 32, table=IQ4_LEVELS), (2, 16), _q4_0),
        BlockType(Scheme("IQ4_XS", 4, 32, table=IQ4_LEVELS), (2, 2, 4, 128), _iq4_xs),
        BlockType(Scheme("MXFP4", 4, 32, table=FP4_LEVELS), (1, 16), _mxfp4),
    )
}
