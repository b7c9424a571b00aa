"""FP8, with a scale for each tensor, row or block. Every spelling of the scale multiplies, even `weight_scale_inv`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....families.family import UnsupportedModel
from .matrices import FP8_DTYPES, BlockGrid, Fp4Matrix, Fp8Matrix
from .method import FLOATS, Method, Settings, Tensors

SCALE_DTYPES = *FLOATS, torch.uint8, torch.float8_e8m0fnu


class Fp8(Method):
    name = "FP8"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (semantics := settings.get("weight_scale_semantics")) is not None:
            raise UnsupportedModel(f"it is GPTQModel's own kind of FP8 (weight_scale_semantics is {semantics!r})")
        height, width = settings.get("weight_block_size") or (0, 0)
        self._block_sizes = [(int(height), int(width))]

    def read(self, tensors: Tensors) -> None:
        read_fp8(tensors, self._block_sizes)
        for module in tensors.prefixes(".weight", (torch.int8,)):  # Some models have MXFP4 experts among FP8 layers.
            with tensors.reading(name := f"{module}.weight"):
                tensors.put(name, Fp4Matrix(tensors.take(name, None, None, None), _take_scales(tensors, name)))


def read_fp8(tensors: Tensors, block_sizes: Sequence[tuple[int, int]]) -> None:
    """Replace each FP8 matrix, and each stack of FP8 experts."""

    def matrix(values: Tensor, scales: Tensor) -> Fp8Matrix:
        return Fp8Matrix(values, BlockGrid(scales, (values.shape[0], values.shape[1]), block_sizes))

    for name in tensors.prefixes(dtypes=FP8_DTYPES):
        with tensors.reading(name):
            values, scales = tensors.take(name, None), _take_scales(tensors, name)
            if values.dim() == 2:
                tensors.put(name, matrix(values, scales))
            elif values.dim() == 3 and scales.shape[:1] == values.shape[:1]:
                tensors.put_experts(name, list(map(matrix, values, scales)))
            else:
                raise ValueError(f"it has the shape {list(values.shape)}, and its scales {list(scales.shape)}")


def _take_scales(tensors: Tensors, weight: str) -> Tensor:
    module = weight.removesuffix(".weight")
    names = f"{weight}_scale_inv", f"{weight}_scale", f"{module}.scale", f"{module}.qscale_weight"
    return tensors.take(next((name for name in names if name in tensors), names[0]), SCALE_DTYPES)
