"""Reads a transformers model's weights by the paths in its spec."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...families.family import Family, UnsupportedModel
from ...spec import ModelSpec, Ref
from ...weights.entries import EMBEDDING, HEAD, Entry
from ...weights.layout import Matrix
from ...weights.source import Stacked, TensorSource, take_runs

LM_HEAD = "lm_head"
"""The path that stands for the model's output embeddings, which lie outside its base model."""


def model_spec(model: Any, family: Family) -> ModelSpec:
    return ModelSpec(family.stack, None if model.get_output_embeddings() is None else Ref((LM_HEAD,)))


def module_at(model: Any, path: str) -> Any:
    try:
        return model.get_output_embeddings() if path == LM_HEAD else model.base_model.get_submodule(path)
    except AttributeError:
        raise UnsupportedModel(f"The model has no module {path}, so it is not its family's stock model") from None


def read_model(
    model: Any, entries: Sequence[Entry], read: Callable[[torch.Tensor], torch.Tensor] = lambda values: values
) -> TensorSource:
    """The matrices stay where they are until they are packed. Every piece that is taken passes through `read`."""
    matrices: dict[str, Matrix] = {}
    tensors, weights = {}, {}
    for entry in entries:
        modules = [module_at(model, path) for path in entry.ref.paths]
        weights[entry.name] = weight = getattr(modules[0], "weight", None)
        if entry.is_matrix:
            matrices[entry.name] = _matrix(entry.ref, modules, read)
        elif weight is not None:
            tensors[f"{entry.name}.weight"] = read(weight.detach())
        if (bias := _bias(entry.ref, modules)) is not None:
            tensors[f"{entry.name}.bias"] = read(bias)
    if weights.get(HEAD) is weights[EMBEDDING]:
        matrices[HEAD] = matrices[EMBEDDING]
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


def _matrix(ref: Ref, modules: list[Any], read: Callable[[torch.Tensor], torch.Tensor]) -> Matrix:
    weights = [module.weight.detach().T if ref.transposed else module.weight.detach() for module in modules]
    if any(each.dim() != 2 or each.shape[1] != weights[0].shape[1] for each in weights):
        raise ValueError(f"{', '.join(ref.paths)} have the shapes {[list(each.shape) for each in weights]}")
    joined = Stacked([(_Parameter(each, read), range(len(each))) for each in weights])
    if ref.order is None or sum(map(len, ref.order)) != joined.shape[0]:  # The store refuses the shape, by name.
        return joined
    return Stacked([(joined, rows) for rows in ref.order])


def _bias(ref: Ref, modules: list[Any]) -> torch.Tensor | None:
    """Among stacked modules, those with no bias get zeros."""
    biases = [getattr(module, "bias", None) for module in modules]
    if all(bias is None for bias in biases):
        return None
    filled = [
        module.weight.new_zeros(module.weight.shape[ref.transposed]) if bias is None else bias.detach()
        for module, bias in zip(modules, biases, strict=True)
    ]
    return take_runs(torch.cat(filled), ref.order)
