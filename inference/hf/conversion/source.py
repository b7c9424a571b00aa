"""Reads a transformers model's weights by the paths in its spec."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...distributed.ranks import Ranks
from ...families.family import Family, UnsupportedModel
from ...families.multimodal import text_model
from ...spec import ModelSpec, Ref
from ...weights.entries import Entry, model_entries
from ...weights.joined import Joined, pieces
from ...weights.layout import Matrix
from ...weights.lazy import LazyMatrix
from ...weights.prequantized import Groups, QuantizedMatrix
from ...weights.source import Stacked, TensorSource, take_runs

LM_HEAD = "lm_head"
"""The path that stands for the model's output embeddings, which lie outside its base model."""
ROOT = "/"
"""The prefix of a path that starts from the model itself, and not from its base model."""


def model_spec(model: Any, family: Family) -> ModelSpec:
    has_head = not family.name and model.get_output_embeddings() is not None
    return ModelSpec(family.stack, Ref((LM_HEAD,)) if has_head else None, family.logits)


def family_entries(model: Any, family: Family, ranks: Ranks | None = None) -> list[Entry]:
    """Return the entries of all the family's stacks. They have one store, so that a shared embedding is packed once."""
    return [
        replace(entry, name=stack_family.prefix + entry.name)
        for stack_family in family.stacks
        for entry in model_entries(model_spec(model, stack_family), ranks)
    ]


def module_at(model: Any, path: str) -> Any:
    try:
        if path.startswith(ROOT):
            return model.get_submodule(path.removeprefix(ROOT))
        return model.get_output_embeddings() if path == LM_HEAD else text_model(model.base_model).get_submodule(path)
    except AttributeError:
        raise UnsupportedModel(f"The model has no module {path}, so it is not its family's stock model") from None


def read_model(
    model: Any, entries: Sequence[Entry], read: Callable[[torch.Tensor], torch.Tensor] = lambda values: values
) -> TensorSource:
    """Return the model's weights for these entries. The matrices stay where they are until they are packed, and every
    piece that is taken from them passes through `read`."""
    matrices: dict[str, Matrix] = {}
    tensors: dict[str, torch.Tensor] = {}
    shared: dict[Any, Matrix] = {}
    for entry in entries:
        ref, modules = entry.ref, [module_at(model, path) for path in entry.ref.paths]
        weights = [getattr(module, ref.parameter, None) for module in modules]
        bias = _bias(ref, modules)
        if entry.kind == "mapped" and isinstance(table := getattr(weights[0], "matrix", None), torch.Tensor):
            weights = [table]  # It stays in its file, in the dtype that it has there.
        elif not entry.is_matrix:
            weights = [weight.materialize() if isinstance(weight, LazyMatrix) else weight for weight in weights]
        if entry.is_matrix:
            # The embedding uses no bias, so a tied head's bias does not stop them from sharing a matrix.
            biases = () if entry.mean_centered else (id(getattr(module, "bias", None)) for module in modules)
            key = *map(id, weights), *biases, ref.transposed, ref.order
            matrices[entry.name] = shared[key] = shared.get(key) or _matrix(ref, weights, read)
        elif (present := [weight.detach() for weight in weights if weight is not None]) and entry.kind == "norm":
            tensors[f"{entry.name}.weight"] = read(torch.cat([weight.flatten() for weight in present]))
        elif present:
            tensors[f"{entry.name}.weight"] = present[0] if entry.kind == "mapped" else read(present[0])
        if bias is not None:
            tensors[f"{entry.name}.bias"] = read(bias)
    return TensorSource(matrices, tensors)


@dataclass(frozen=True)
class _Parameter:
    """One module's weight, as a `Matrix`."""

    values: torch.Tensor
    read: Callable[[torch.Tensor], torch.Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return self.read(self.values[rows])


class _QuantizedParameter(QuantizedMatrix):
    """One module's weight in a quantized checkpoint."""

    def __init__(self, matrix: QuantizedMatrix, read: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__(matrix.scheme, matrix.shape, matrix.order)
        self._matrix, self._read = matrix, read

    def groups(self, rows: slice) -> Groups:
        groups = self._matrix.groups(rows)
        return groups._replace(codes=self._read(groups.codes))

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return self._read(self._matrix[rows])


def _as_matrix(weight: torch.Tensor, read: Callable[[torch.Tensor], torch.Tensor]) -> Matrix:
    if isinstance(weight, LazyMatrix) and isinstance(weight.matrix, QuantizedMatrix) and not weight.transposed:
        return _QuantizedParameter(weight.matrix, read)
    return _Parameter(weight, read)


def _matrix(ref: Ref, parameters: list[Any], read: Callable[[torch.Tensor], torch.Tensor]) -> Matrix:
    if ref.convolution:
        parameters = [parameter.detach().movedim(1, -1).flatten(1) for parameter in parameters]
    weights = [part for parameter in parameters for part in _parts(parameter.detach(), ref.transposed)]
    if any(weight.dim() != 2 or weight.shape[1] != weights[0].shape[1] for weight in weights):
        raise ValueError(
            f"{', '.join(ref.paths)} have the shapes {[list(parameter.shape) for parameter in parameters]}"
        )
    joined = Stacked([(_as_matrix(weight, read), range(len(weight))) for weight in weights])
    if ref.order is None or max(run.stop for run in ref.order) != joined.shape[0]:  # The store refuses the shape.
        return joined
    return Stacked([(joined, rows) for rows in ref.order])


def _parts(weight: torch.Tensor, transposed: bool) -> Sequence[torch.Tensor]:
    """Return the `[outputs, inputs]` matrices that `weight` stacks."""
    if isinstance(weight, Joined) and weight.transposed == transposed:
        return pieces(weight)
    parts = weight.unbind() if weight.dim() == 3 else [weight]
    return [part.t() if transposed and part.dim() == 2 else part for part in parts]


def _bias(ref: Ref, modules: list[Any]) -> torch.Tensor | None:
    """Return the stacked modules' biases, with zeros for a module that has none. Return None if none has a bias."""
    biases = [getattr(module, "bias", None) for module in modules]
    if not ref.bias or all(bias is None for bias in biases):
        return None
    filled = [
        torch.zeros(module.weight.shape[ref.transposed], dtype=module.weight.dtype, device=module.weight.device)
        if bias is None
        else bias.detach()
        for module, bias in zip(modules, biases, strict=True)
    ]
    return take_runs(torch.cat(filled), ref.order)
