"""Rejoins latent attention's `kv_b_proj`. GGUF has its key and value halves apart, and the key half transposed."""

import torch
from torch import Tensor

from ....weights.layout import Matrix
from ....weights.prequantized import Groups, QuantizedMatrix, Scheme, round_to_8_bits
from .blocks import FLOAT_TYPES
from .tensors import FileTensor


def join_halves(keys: FileTensor, values: FileTensor) -> Matrix:
    """`keys` is `[heads, rank, key size]`, and `values` is `[heads, value size, rank]`."""
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise ValueError(f"attn_k_b and attn_v_b have the shapes {list(keys.shape)} and {list(values.shape)}")
    joined = _ByHead(keys, values)
    return joined if keys.type_name in FLOAT_TYPES and values.type_name in FLOAT_TYPES else _Rounded(joined)


class _ByHead:
    def __init__(self, keys: FileTensor, values: FileTensor) -> None:
        self._heads = list(zip(keys.unbind(), values.unbind(), strict=True))
        self._head_rows = keys.shape[2] + values.shape[1]
        self.shape = len(self._heads) * self._head_rows, values.shape[2]

    def __getitem__(self, rows: slice) -> Tensor:
        first, skipped = divmod(rows.start, self._head_rows)
        heads = self._heads[first : -(-rows.stop // self._head_rows)]
        joined = torch.cat([half for keys, values in heads for half in (keys.read().T, values.read())])
        return joined[skipped:][: rows.stop - rows.start]


class _Rounded(QuantizedMatrix):
    """The key half's groups run down the columns, so its codes cannot be kept. The matrix is packed in 8 bits."""

    def __init__(self, matrix: _ByHead) -> None:
        super().__init__(Scheme("rejoined", 8, 32), matrix.shape)
        self._matrix = matrix

    def groups(self, rows: slice) -> Groups:
        return round_to_8_bits(self._matrix[rows], self.scheme.group)

    def __getitem__(self, rows: slice) -> Tensor:
        return self._matrix[rows]
