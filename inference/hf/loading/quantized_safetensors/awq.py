"""AWQ in its GEMM layout. `qweight` is `[inputs, outputs]` and `qzeros` is `[groups, outputs]`. Both are packed along
the outputs: a word has four even outputs and then the four odd ones."""

from functools import partial

import torch
from torch import Tensor

from ....families.family import UnsupportedModel
from ....weights.prequantized import Groups, QuantizedMatrix, Scheme, round_to_8_bits
from .matrices import ROUNDED_GROUP, BlockGrid, IntegerMatrix
from .method import FLOATS, Method, Settings, Tensors, first_setting, group_sizes, refuse_extras

_SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28
"""Where each of a word's eight outputs starts."""


class Awq(Method):
    name, default_dtype = "AWQ", torch.float16

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        layout = first_setting(settings, "version", "checkpoint_format", "format", default="gemm")
        layout = "llm-awq" if settings.get("backend") == "llm-awq" else layout
        if layout != "gemm":
            raise UnsupportedModel(f"its AWQ version is {layout!r}, and only 'gemm' is supported")
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            raise UnsupportedModel(f"it has {bits} bits, and AWQ is supported with 4")
        refuse_extras(settings)
        self._group_sizes = group_sizes(settings)

    def read(self, tensors: Tensors) -> None:
        matrices: dict[str, QuantizedMatrix] = {}
        for module in tensors.prefixes(".qweight"):
            with tensors.reading(module):
                matrices[module] = self._matrix(tensors, module)
        for activation in tensors.prefixes(".scales"):
            with tensors.reading(activation):
                _fold_activation_scales(matrices, activation, tensors.take(f"{activation}.scales", FLOATS, None))
        for module, matrix in matrices.items():
            tensors.put_layer(module, matrix)

    def _matrix(self, tensors: Tensors, module: str) -> IntegerMatrix:
        qweight = tensors.take(f"{module}.qweight", (torch.int32,), None, None)
        inputs, words = qweight.shape
        scales = tensors.take(f"{module}.scales", FLOATS, None, 8 * words)
        qzeros = tensors.take(f"{module}.qzeros", (torch.int32,), len(scales), words)
        grid = BlockGrid(scales.T, (8 * words, inputs), self._group_sizes)
        return IntegerMatrix(self.name, 4, partial(_outputs, qweight), grid, partial(_outputs, qzeros), None)


def _outputs(packed: Tensor, rows: slice) -> Tensor:
    """Return the uint8 `[rows, len(packed)]` codes of some outputs."""
    first, skipped = divmod(rows.start, 8)
    words = packed[:, first : -(-rows.stop // 8)].T.contiguous()
    shifted = words[:, None] >> torch.tensor(_SHIFTS, dtype=torch.int32, device="cpu")[:, None]
    return shifted.flatten(0, 1)[skipped : skipped + rows.stop - rows.start].to(torch.uint8).bitwise_and_(15)


def _fold_activation_scales(matrices: dict[str, QuantizedMatrix], activation: str, scales: Tensor) -> None:
    """In an MLP without a gate, AutoAWQ divides the activation's result by `scales`. Divide the columns of the layer
    that reads it instead."""
    if (scales == 1).all():
        return
    mlp = activation.rpartition(".")[0]
    readers = [
        name for name, matrix in matrices.items() if name.startswith(f"{mlp}.") and matrix.shape[1] == len(scales)
    ]
    if len(readers) != 1:
        raise ValueError(f"{len(readers)} quantized layers could read its {len(scales)} scaled outputs")
    matrices[readers[0]] = _DividedColumns(matrices[readers[0]], scales)


class _DividedColumns(QuantizedMatrix):
    """No grouped format has a scale for each column, so the codes are rounded to 8 bits. Indexing is exact."""

    def __init__(self, matrix: QuantizedMatrix, divisors: Tensor) -> None:
        super().__init__(Scheme("AWQ with activation scales", 8, ROUNDED_GROUP), matrix.shape)
        self._matrix, self._divisors = matrix, divisors

    def groups(self, rows: slice) -> Groups:
        return round_to_8_bits(self[rows], ROUNDED_GROUP)

    def __getitem__(self, rows: slice) -> Tensor:
        return self._matrix[rows] / self._divisors
