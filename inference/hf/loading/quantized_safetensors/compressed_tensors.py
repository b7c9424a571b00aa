"""compressed-tensors, as llm-compressor writes it. Matrices are `[outputs, inputs]`. Integers are signed, and are
either one to a byte (`weight`) or shifted to be unsigned and packed along the inputs (`weight_packed`)."""

import torch
from torch import Tensor

from ....families.family import UnsupportedModel
from .bits import unpack, unpack_columns, word_count
from .fp8 import read_fp8
from .matrices import BlockGrid, Fp4Matrix, IntegerMatrix, ReadRows
from .method import FLOATS, Method, Settings, Tensors

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
)
_INTEGERS = torch.int32, torch.int64


class CompressedTensors(Method):
    name = "compressed-tensors"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise UnsupportedModel(f"its weights are stored with sparsity ({sparsity!r})")
        for name, transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
            # A transform of the weights alone has been applied to them already.
            if any(use["location"] not in ("weight_input", "weight_output") for use in transform["apply"]):
                raise UnsupportedModel(f"its transform {name!r} rotates activations at run time")
        groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        for group in groups:
            if (layout := group.get("format") or settings.get("format")) not in _FORMATS:
                raise UnsupportedModel(f"its compressed-tensors format is {layout!r}, not one of {', '.join(_FORMATS)}")
        weights = [group["weights"] for group in groups]
        self._bits = sorted({part.get("num_bits", 8) for part in weights if part.get("type", "int") == "int"})
        sizes = (part.get("block_structure") or (1, part.get("group_size") or 0) for part in weights)
        self._block_sizes = [(int(height), int(width)) for height, width in sizes]

    def read(self, tensors: Tensors) -> None:
        for suffix, dtype, read in (
            (".weight_packed", torch.int32, self._packed_integers),
            (".weight_packed", torch.uint8, self._packed_floats),
            (".weight", torch.int8, self._bytes),
        ):
            for module in tensors.prefixes(suffix, (dtype,)):
                with tensors.reading(module):
                    tensors.put(
                        f"{module}.weight", read(tensors, module, tensors.take(module + suffix, None, None, None))
                    )
        for module in tensors.prefixes(".weight_zero_point"):  # Early releases saved them for floats too.
            with tensors.reading(module):
                if tensors.take(f"{module}.weight_zero_point", None).float().any():
                    raise ValueError("it has zero points, but no integers")
        read_fp8(tensors, self._block_sizes)

    def _packed_integers(self, tensors: Tensors, module: str, packed: Tensor) -> IntegerMatrix:
        outputs, inputs = tensors.take(f"{module}.weight_shape", _INTEGERS, 2).tolist()
        bits = next((bits for bits in self._bits if packed.shape == (outputs, word_count(inputs, bits))), None)
        if bits is None or not 1 <= bits <= 8:
            raise ValueError(f"{list(packed.shape)} words are not {[outputs, inputs]} codes of {self._bits} bits")
        return self._integers(tensors, module, (outputs, inputs), bits, lambda rows: unpack(packed[rows], bits))

    def _bytes(self, tensors: Tensors, module: str, values: Tensor) -> IntegerMatrix:
        bits = min(max(self._bits, default=8), 8)

        def codes(rows: slice) -> Tensor:
            unsigned = values[rows].view(torch.uint8) + (1 << bits - 1)
            if bits < 8 and unsigned.max() >> bits:
                raise ValueError(f"{module}.weight has values that do not fit the {bits} bits of its config")
            return unsigned

        return self._integers(tensors, module, (values.shape[0], values.shape[1]), bits, codes)

    def _integers(
        self, tensors: Tensors, module: str, shape: tuple[int, int], bits: int, codes: ReadRows
    ) -> IntegerMatrix:
        scales = BlockGrid(tensors.take(f"{module}.weight_scale", FLOATS), shape, self._block_sizes)
        zeros = g_idx = None
        if (name := f"{module}.weight_zero_point") in tensors:
            zeros = self._zero_points(tensors.take(name, (torch.int8, torch.int32)), bits, scales)
        if (name := f"{module}.weight_g_idx") in tensors:
            g_idx = tensors.take(name, _INTEGERS, shape[1])
            g_idx = None if (g_idx == -1).all() else g_idx  # The library's value for inputs that it did not reorder.
        return IntegerMatrix(f"INT{bits}", bits, codes, scales, zeros, g_idx)

    def _zero_points(self, stored: Tensor, bits: int, scales: BlockGrid) -> ReadRows:
        """Zero points are signed bytes, or are shifted like the codes and packed along the outputs."""
        height, width = scales.values.shape
        if stored.dtype == torch.int32 and stored.shape == (word_count(scales.shape[0], bits), width):
            return lambda rows: unpack_columns(stored.T, bits, rows).T
        if stored.dtype == torch.int8 and stored.numel() == height * width:
            grid = BlockGrid(stored.reshape(height, width), scales.shape, self._block_sizes)
            return lambda rows: grid[rows] + (1 << bits - 1)
        raise ValueError(f"its zero points are {stored.dtype} {list(stored.shape)}, and its scales {[height, width]}")

    @staticmethod
    def _packed_floats(tensors: Tensors, module: str, packed: Tensor) -> Fp4Matrix:
        if (name := f"{module}.weight_global_scale") not in tensors:
            return Fp4Matrix(packed, tensors.take(f"{module}.weight_scale", (torch.uint8,)))
        divisor = tensors.take(name, FLOATS, 1).item()
        return Fp4Matrix(packed, tensors.take(f"{module}.weight_scale", (torch.float8_e4m3fn, *FLOATS)), divisor)
