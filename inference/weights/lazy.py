"""A tensor that stands for a matrix in a file which transformers cannot map, such as a quantized one."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .layout import Matrix, row_chunks

aten = torch.ops.aten


class LazyMatrix(Tensor):
    """A 2D tensor with no storage. Indexing reads only the rows that it needs, and an operator gets a copy of all."""

    matrix: Matrix
    transposed: bool
    """Whether the tensor is `[inputs, outputs]`, as GPT-2's weights are. The matrix is always `[outputs, inputs]`."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: Matrix, dtype: torch.dtype, transposed: bool = False) -> Any:
        shape = tuple(matrix.shape)[:: -1 if transposed else 1]
        lazy: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        lazy.matrix, lazy.transposed = matrix, transposed
        return lazy

    def materialize(self) -> Tensor:
        values = torch.empty(self.matrix.shape, dtype=self.dtype, device="cpu")
        for rows in row_chunks(len(values), values.shape[1], values.device):
            values[rows] = self.matrix[rows]
        return values.T.contiguous() if self.transposed else values

    def __getitem__(self, index: Any) -> Tensor:
        if index is Ellipsis:
            return self
        if not self.transposed and isinstance(index, slice) and (rows := range(len(self))[index]) and rows.step == 1:
            return self.matrix[rows.start : rows.stop].to(self.dtype)
        if not self.transposed and isinstance(index, Tensor) and index.dtype == torch.int64 and index.numel():
            distinct, places = index.remainder(len(self)).unique(return_inverse=True)
            return torch.cat([self[row : row + 1] for row in distinct.tolist()])[places]
        return self.materialize()[index]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.detach.default:
            return cls(args[0].matrix, args[0].dtype, args[0].transposed)
        if func is aten.t.default or (func is aten.permute.default and list(args[1]) == [1, 0]):
            return cls(args[0].matrix, args[0].dtype, not args[0].transposed)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{func} would change weights that are still in their file")
        args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)
