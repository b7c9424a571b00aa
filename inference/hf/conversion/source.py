"""Reads a transformers model's weights by the paths in its spec."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...distributed.ranks import Ranks
from ...families.family import Family, UnsupportedModel
from ...spec import ModelSpec, Ref
from ...weights.entries import Entry, model_entries
from ...weights.joined import Joined, pieces
from ...weights.layout import Matrix
from ...weights.source import Stacked, TensorSource, take_runs

LM_HEAD = "lm_head"
"""The path that stands for the model's output embeddings, which lie outside its base model."""
ROOT = "/"
"""It begins a path that starts from the model itself, and not from its base model."""


def model_spec(model: Any, family: Family) -> ModelSpec:
    has_head = not family.name and model.get_output_embeddings() is not None
    return ModelSpec(family.stack, Ref((LM_HEAD,)) if has_head else None, family.logits)


def family_entries(model: Any, family: Family, ranks: Ranks | None = None) -> list[Entry]:
    """Those of all its stacks. They have one store, so that an embedding that they share is packed once."""
    return [
        replace(entry, name=each.prefix + entry.name)
        for each in family.stacks
        for entry in model_entries(model_spec(model, each), ranks)
    ]


def module_at(model: Any, path: str) -> Any:
    try:
        if path.startswith(ROOT):
            return model.get_submodule(path.removeprefix(ROOT))
        return model.get_output_embeddings() if path == LM_HEAD else model.base_model.get_submodule(path)
    except AttributeError:
        raise UnsupportedModel(f"The model has no module {path}, so it is not its family's stock model") from None


def read_model(
    model: Any, entries: Sequence[Entry], read: Callable[[torch.Tensor], torch.Tensor] = lambda values: values
) -> TensorSource:
    """The matrices stay where they are until they are packed. Every piece that is taken passes through `read`."""
    matrices: dict[str, Matrix] = {}
    tensors: dict[str, torch.Tensor] = {}
    shared: dict[Any, Matrix] = {}
    for entry in entries:
        ref, modules = entry.ref, [module_at(model, path) for path in entry.ref.paths]
        weights = [getattr(module, ref.parameter, None) for module in modules]
        bias = _bias(ref, modules)
        if entry.is_matrix:
            # The embedding has no use for a bias, so a tied head's does not part them.
            biases = () if entry.conditioned else (id(getattr(module, "bias", None)) for module in modules)
            key = *map(id, weights), *biases, ref.transposed, ref.order
            matrices[entry.name] = shared[key] = shared.get(key) or _matrix(ref, weights, read)
        elif (present := [each.detach() for each in weights if each is not None]) and entry.kind == "norm":
            tensors[f"{entry.name}.weight"] = read(torch.cat([each.flatten() for each in present]))
        elif present:
            tensors[f"{entry.name}.weight"] = read(present[0])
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


def _matrix(ref: Ref, parameters: list[Any], read: Callable[[torch.Tensor], torch.Tensor]) -> Matrix:
    weights = [part for each in parameters for part in _parts(each.detach(), ref.transposed)]
    if any(
        each.dim() != 2 or each.shape[not ref.transposed] != weights[0].shape[not ref.transposed] for each in weights
    ):
        raise ValueError(f"{', '.join(ref.paths)} have the shapes {[list(each.shape) for each in parameters]}")
    weights = [each.T for each in weights] if ref.transposed else weights
    joined = Stacked([(_Parameter(each, read), range(len(each))) for each in weights])
    if ref.order is None or max(run.stop for run in ref.order) != joined.shape[0]:  # The store refuses the shape.
        return joined
    return Stacked([(joined, rows) for rows in ref.order])


def _parts(weight: torch.Tensor, transposed: bool) -> Sequence[torch.Tensor]:
    if isinstance(weight, Joined) and not transposed:
        return pieces(weight)
    return weight.unbind() if weight.dim() == 3 else [weight]


def _bias(ref: Ref, modules: list[Any]) -> torch.Tensor | None:
    """Among stacked modules, those with no bias get zeros."""
    biases = [getattr(module, "bias", None) for module in modules]
    if not ref.bias or all(bias is None for bias in biases):
        return None
    filled = [
        module.weight.new_zeros(module.weight.shape[ref.transposed]) if bias is None else bias.detach()
        for module, bias in zip(modules, biases, strict=True)
    ]
    return take_runs(torch.cat(filled), ref.order)
