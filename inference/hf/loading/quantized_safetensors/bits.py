"""Unpacks codes from words. The words of a row are one little-endian stream of bits, so a code may span two."""

import torch
import torch.nn.functional as F
from torch import Tensor


def word_count(codes: int, bits: int) -> int:
    """Return the number of 32-bit words that hold this many codes."""
    return -(-codes * bits // 32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Return the uint8 codes in each row of `words`, including any padding at its end."""
    # Flattening also gives an axis of one word the stride that a view of bytes needs.
    packed = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return packed
    if bits == 4:  # Spreading a byte over two is several times faster than interleaving two tensors.
        pairs = packed.short()
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    runs = F.pad(packed, (0, -packed.shape[1] % bits)).unflatten(1, (-1, bits))  # Each has eight codes.
    codes = F.pad(runs, (0, 8 - bits)).view(torch.int64) >> torch.arange(0, 8 * bits, bits, device=words.device)
    return codes.to(torch.uint8).bitwise_and_((1 << bits) - 1).flatten(1)


def unpack_columns(words: Tensor, bits: int, columns: slice, added: int = 0) -> Tensor:
    """Return `unpack(words + added, bits)[:, columns]`, reading only the words near those columns."""
    first_run, skipped = divmod(columns.start, 32)
    codes = unpack(words[:, first_run * bits : word_count(columns.stop, bits)] + added, bits)
    return codes[:, skipped : skipped + columns.stop - columns.start]
