"""Maps a GGUF file, or the shards of one, and checks that it is whole."""

import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGUFValueType

from ....families.family import UnsupportedModel
from .blocks import BLOCK_TYPES, FLOAT_TYPES
from .tensors import FileTensor

_LENGTH = struct.Struct("<Q")
_ARRAY_HEADER = struct.Struct("<IQ")


class Metadata(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ValueError(f"The GGUF file lacks the key {key}")


class GgufFile:
    def __init__(self, paths: Sequence[Path]) -> None:
        """`paths` are the shards, in order. The first has the metadata."""
        readers = [_open(path) for path in paths]
        self.name, self.metadata = paths[0].name, readers[0].metadata()
        self.mapped = [torch.from_numpy(reader.data) for reader in readers]
        self.tensors = {
            info.name: _tensor(self.name, info, mapped)
            for reader, mapped in zip(readers, self.mapped, strict=True)
            for info in reader.tensors
        }
        shards, tensors = self.metadata.get("split.count") or 1, self.metadata.get("split.tensors.count")
        if shards != len(paths):
            raise ValueError(
                f"{self.name} is one of {shards} shards: keep their names, which end like -00001-of-{shards:05}.gguf"
            )
        if tensors not in (None, len(self.tensors)):
            raise ValueError(f"The shards of {self.name} hold {len(self.tensors)} tensors, and should hold {tensors}")

    def __getitem__(self, key: str) -> Any:
        """Return a hyperparameter, whose `key` is given without the architecture's prefix."""
        return self.metadata[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def has(self, name: str) -> bool:
        """Return whether the model, or any of its layers, has a tensor of this name."""
        return any(f".{tensor}".endswith(f".{name}") for tensor in self.tensors)

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    @property
    def main_type(self) -> str:
        """The type of the most weights, among the quantized types if there are any."""
        sizes: dict[str, int] = {}
        for tensor in self.tensors.values():
            sizes[tensor.type_name] = sizes.get(tensor.type_name, 0) + prod(tensor.shape)
        return max(sizes, key=lambda name: (name in BLOCK_TYPES, sizes[name]))

    @property
    def quantization(self) -> str | None:
        """The name of the mix of types, such as "Q4_K_M", or None if all tensors are floating."""
        if self.main_type in FLOAT_TYPES:
            return None
        mixes = {mix.value: mix.name.removeprefix("MOSTLY_") for mix in gguf.LlamaFileType if "MOSTLY_" in mix.name}
        mix = mixes.get(self.metadata.get("general.file_type", -1))
        return self.main_type if mix is None or mix in FLOAT_TYPES else mix


class _Strings(Sequence[str]):
    """An array of strings, which are decoded as they are read."""

    def __init__(self, data: memoryview, start: int, count: int) -> None:
        self._data, self._starts = data, array("Q", [start])
        for _ in range(count):
            start += _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
            self._starts.append(start)
        self.stop = start

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        return str(self._data[self._starts[index] + _LENGTH.size : self._starts[index + 1]], "utf-8", "replace")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


class _Reader(gguf.GGUFReader):
    """The library's reader, with bounds checks and faster arrays. It would make NumPy objects for every element, which
    takes about 50 microseconds and 3 kB for each token of a vocabulary."""

    def __init__(self, path: Path) -> None:
        self._arrays: dict[int, Sequence[Any]] = {}
        super().__init__(path, "c")  # A private mapping, whose pages system/resident.py can release.

    def metadata(self) -> Metadata:
        return Metadata({key: self._value(field) for key, field in self.fields.items()})

    def _value(self, field: gguf.ReaderField) -> Any:
        if field.types == [GGUFValueType.FLOAT32]:
            return float(str(field.parts[-1][0]))  # The shortest decimal, so that 1e-5 is as in the original's config.
        return self._arrays[id(field.parts[-1])] if id(field.parts[-1]) in self._arrays else field.contents()

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if (stop := int(offset) + np.dtype(dtype).itemsize * int(count)) > len(self.data):
            raise ValueError(f"it describes data up to byte {stop:,}, but has only {len(self.data):,}")
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = _ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
        start = orig_offs + _ARRAY_HEADER.size
        items: Sequence[Any]
        if item_type == GGUFValueType.STRING:
            items = _Strings(self.data.data, start, count)
            part = self._get(start, np.uint8, items.stop - start)
        else:
            part = self._get(start, self.gguf_scalar_to_np[GGUFValueType(item_type)], count)
            items = part.tolist()
        self._arrays[id(part)] = items
        return _ARRAY_HEADER.size + part.nbytes, [part], [0], [GGUFValueType.ARRAY, GGUFValueType(item_type)]


def _open(path: Path) -> _Reader:
    try:
        return _Reader(path)
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise UnsupportedModel(f"{path.name} has a tensor of an unknown type: {unknown[1]}") from error
        raise ValueError(f"{path.name} is truncated or is not a GGUF file: {error}") from error


def _tensor(file_name: str, info: gguf.ReaderTensor, mapped: torch.Tensor) -> FileTensor:
    type_name, shape = info.tensor_type.name, tuple(reversed(info.shape.tolist()))
    if type_name not in FLOAT_TYPES and type_name not in BLOCK_TYPES:
        raise UnsupportedModel(
            f"{info.name} of {file_name} has the type {type_name}, which is not supported. These are: "
            f"{', '.join([*FLOAT_TYPES, *BLOCK_TYPES])}"
        )
    if not shape or not 0 < prod(shape) == info.n_elements:
        raise ValueError(f"{info.name} of {file_name} has the impossible shape {list(shape)}")
    if info.data_offset % 4:
        raise ValueError(f"{info.name} of {file_name} is misaligned, at byte {info.data_offset:,}")
    data = mapped[info.data_offset : info.data_offset + info.n_bytes]
    return FileTensor(type_name, shape, data.view(prod(shape[:-1]), -1))
