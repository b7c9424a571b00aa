"""Swaps a model's parameters and buffers for read-only handles on the store."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ...families import rope
from ...spec import Ref
from ...weights.entries import Entry
from ...weights.source import take_runs
from ...weights.store import WeightStore
from ..patching.parameter import PackedParameter, Source, refuse_loading, unpack_state
from .source import module_at


def install_handles(model: Any, entries: Sequence[Entry], store: WeightStore, device: torch.device) -> None:
    """Leaves `model` with no second copy of a weight, and no tensor whose change would go unnoticed."""
    sources = parameter_sources(model, entries, store)
    handles = {
        old: PackedParameter(source, old.shape, store.precision.dtype, device) for old, source in sources.items()
    }
    for module in model.modules():
        slots: dict[str, Any] = module._parameters
        slots.update({name: handles[old] for name, old in slots.items() if old in handles})
    for module in model.base_model.modules():
        for name, old in module._buffers.items():
            if old is not None and name not in rope.rewritten(module):
                own = old.to(device, copy=True)
                module._buffers[name] = PackedParameter(own.clone, own.shape, own.dtype, own.device, False)
    for owner in {model, model.base_model}:
        owner.register_state_dict_post_hook(unpack_state)
        owner.register_load_state_dict_pre_hook(refuse_loading)


def parameter_sources(model: Any, entries: Sequence[Entry], store: WeightStore) -> dict[torch.Tensor, Source]:
    """For each parameter that the store holds, how to get its values back."""
    return dict(pair for entry in entries for pair in _sources(model, entry, store))


def _sources(model: Any, entry: Entry, store: WeightStore) -> Iterator[tuple[torch.Tensor, Source]]:
    ref, start = entry.ref, 0
    for module in (module_at(model, path) for path in ref.paths):
        rows = slice(None)
        if entry.is_matrix:
            rows = slice(start, start + module.weight.shape[ref.transposed])
            start = rows.stop
            unpack = partial(store.matrices[entry.name].unpack, store.precision.dtype)
            yield module.weight, partial(_module_rows, unpack, ref, rows) if entry.is_whole else _sharded
        for part in ("bias",) if entry.is_matrix else ("weight", "bias"):
            if (old := getattr(module, part, None)) is not None:
                yield old, partial(_module_rows, store.tensors[f"{entry.name}.{part}"].clone, ref, rows)


def _module_rows(read: Callable[[], torch.Tensor], ref: Ref, rows: slice) -> torch.Tensor:
    """Undoes the stacking of the modules. `read` gives a new tensor."""
    values = read()
    if ref.order is not None:
        values = values[take_runs(torch.arange(len(values), device=values.device), ref.order).argsort()]
    if len(ref.paths) > 1:
        values = values[rows].clone()
    return values.t() if ref.transposed else values


def _sharded() -> torch.Tensor:
    raise RuntimeError("This rank holds only its shard of the block weights. Save or read the model before sharding.")
