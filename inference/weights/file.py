"""Packed weights in a safetensors file, which is mapped when it is read and checked before it is used."""

import json
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
import xxhash
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..system.huge_pages import cache_file, file_writer
from ..system.resident import MappedPages
from .entries import is_mapped
from .groupwise import GROUPWISE
from .layout import Layout
from .packed import MixedWeight, PackedWeight, Packer
from .precision import FORMATS

_PAGE = 4096
_CHUNK_BYTES = 8 << 20
_HEADER = "__header__"
"""The key of the file header's checksum, among those of the tensors."""
_FLOATS = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_INTEGERS = {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_DTYPES = _FLOATS | _INTEGERS | {torch.bool: "BOOL"}


class MatrixRecord(BaseModel):
    """The metadata of a matrix that its tensors do not give. In a file, a matrix always has the panel layout."""

    model_config = ConfigDict(extra="forbid", strict=True)

    format: str
    outputs: int = Field(gt=0)
    inputs: int = Field(gt=0)
    gated: bool
    conditioned: bool
    """Whether the matrix has both `columns` and a `mean`."""
    balanced: bool = False
    """Whether the matrix has `columns` but no `mean`."""
    reordered: bool = False
    """Whether the matrix has an `order`."""
    source_type: str = ""
    pieces: "list[MatrixRecord]" = []
    """For a matrix whose rows have several formats. The tensors of piece i are named as for a matrix "<name>.<i>"."""


def matrix_tensors(name: str, weight: PackedWeight) -> tuple[MatrixRecord, dict[str, Tensor]]:
    """Return a matrix's record and its tensors, on the CPU. The bias is not included."""
    weight = Packer(torch.device("cpu"), panels=True).adopt(weight)
    pieces = weight.pieces if isinstance(weight, MixedWeight) else ()
    saved_pieces = [matrix_tensors(f"{name}.{index}", piece) for index, piece in enumerate(pieces)]
    record = MatrixRecord(
        format=weight.format.name,
        outputs=weight.outputs,
        inputs=weight.inputs,
        gated=weight.layout.gated,
        conditioned="mean" in weight.parts,
        balanced="columns" in weight.parts and "mean" not in weight.parts,
        reordered="order" in weight.parts,
        source_type=weight.source_type,
        pieces=[piece for piece, _ in saved_pieces],
    )
    if saved_pieces:
        return record, {key: values for _, tensors in saved_pieces for key, values in tensors.items()}
    return record, {f"{name}.{part}": values for part, values in {"data": weight.data, **weight.parts}.items()}


def take_matrix(name: str, record: MatrixRecord, tensors: dict[str, Tensor]) -> PackedWeight:
    """Pop a matrix's tensors from `tensors` and rebuild it. Each must have exactly the size that a kernel reads."""
    if record.pieces:
        pieces = [take_matrix(f"{name}.{index}", piece, tensors) for index, piece in enumerate(record.pieces)]
        if any(piece.gated or piece.pieces or piece.inputs != record.inputs for piece in record.pieces):
            raise ValueError(f"the pieces of {name} do not make up one matrix")
        return MixedWeight.of(pieces)
    if (format := FORMATS.get(record.format)) is None or format is GROUPWISE:
        raise ValueError(f"{name} has the unknown format {record.format!r}")
    layout = Layout(record.outputs, record.inputs, record.gated, panels=True)

    def take(part: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        found = tensors.pop(f"{name}.{part}", None)
        if found is None or (found.dtype, found.shape) != (dtype, shape):
            description = "missing" if found is None else f"{found.dtype} {list(found.shape)}"
            raise ValueError(f"{name}.{part} is {description}, and should be {dtype} {list(shape)}")
        return found

    sizes = dict.fromkeys(format.row_parts, layout.stored_rows)
    column_parts = ("columns", "mean") if record.conditioned else ("columns",) * record.balanced
    sizes |= dict.fromkeys(column_parts if format.quantized else (), layout.inputs)
    parts = {part: take(part, torch.float32, (size,)) for part, size in sizes.items()}
    if record.reordered:
        parts["order"] = order = take("order", torch.int32, (layout.inputs,))
        if not torch.equal(order.sort().values, torch.arange(layout.inputs, dtype=torch.int32, device="cpu")):
            raise ValueError(f"{name}.order is not a permutation of its inputs")
    return PackedWeight(
        format, layout, take("data", format.dtype, layout.shape(format)), parts, source_type=record.source_type
    )


def write(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Write the tensors and return their checksums.

    safetensors' own writer aligns tensors to only 8 bytes, which would make most of a kernel's loads cross a cache
    line. Here the data starts on a page boundary, and tensors whose size is a multiple of a cache line come first.
    """
    order = sorted(tensors, key=lambda name: (tensors[name].nbytes % 64 > 0, -tensors[name].itemsize))
    header, offset = {}, 0
    for name in order:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{name} has the dtype {tensor.dtype}, which a packed folder cannot hold")
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)
    text = struct.pack("<Q", len(text)) + text
    with file_writer(path) as append:
        append(text)
        checksums = {name: _xxh3(name, tensors[name], append) for name in order}
    return {_HEADER: xxhash.xxh3_128_hexdigest(text)} | checksums


def _xxh3(name: str, values: Tensor, append: Callable[[memoryview], None] | None = None) -> str:
    """Return a tensor's checksum, and pass its bytes to any `append`. A mapped table's pages are released."""
    checksum, pages = xxhash.xxh3_128(), MappedPages([values] if is_mapped(name) else [])
    for chunk in values.detach().reshape(-1).split(_CHUNK_BYTES // values.itemsize):
        checksum.update(data := _bytes(chunk).data)
        if append is not None:
            append(data)
        pages.release()
    return checksum.hexdigest()


def read(path: Path, checksums: Mapping[str, str], page_sums: bool = False) -> dict[str, Tensor]:
    """Map the file's tensors and verify every byte. `page_sums` selects the checksum of format versions 1 to 4."""
    cache_file(path)
    try:
        with torch.inference_mode(False):  # Some become parameters.
            tensors = load_file(path)
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path.name} is truncated or is not a safetensors file ({error})") from error
    if not page_sums and xxhash.xxh3_128_hexdigest(_read_header(path)) != checksums.get(_HEADER):
        raise ValueError(f"the header of {path.name} does not match its checksum")
    if mismatched := sorted(tensors.keys() ^ (checksums.keys() - {_HEADER})):
        raise ValueError(
            f"{path.name} {'has an unlisted' if mismatched[0] in tensors else 'lacks the'} tensor {mismatched[0]}"
        )
    for name, values in tensors.items():
        if (_page_sums(values) if page_sums else _xxh3(name, values)) != checksums[name]:
            raise ValueError(f"{name} in {path.name} does not match its checksum")
    return tensors


def _read_header(path: Path) -> bytes:
    """Read the bytes before the first tensor. safetensors has checked that the tensors cover all the rest."""
    with path.open("rb") as file:
        length = file.read(8)
        return length + file.read(int.from_bytes(length, "little"))


def _page_sums(values: Tensor) -> str:
    """Return the CRC-32 of each whole page's sum of 64-bit words, followed by the remaining bytes."""
    data = _bytes(values)
    aligned_size = len(data) - len(data) % _PAGE
    sums = data[:aligned_size].view("<u8").reshape(-1, _PAGE // 8).sum(1)
    return f"{zlib.crc32(data[aligned_size:].data, zlib.crc32(sums.data)):08x}"


def _bytes(values: Tensor) -> np.ndarray:
    return values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
