"""Swaps a model's parameters and buffers for read-only handles on the store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...families import rope
from ...layers.vocabulary import Gathered, MappedProjection, whole_projection
from ...ops.plan.linear import LinearOp
from ...ops.plan.projection import GateUpCache, Projection
from ...runtime.target import Target
from ...weights.entries import Entry
from ...weights.store import WeightStore
from .. import traits
from ..patching.parameter import (
    PackedParameter,
    RefuseCasting,
    Values,
    refuse_loading,
    replace_parameters,
    unpack_state,
)
from ..patching.peft_layers import is_loading_adapter
from ..patching.products import Operand
from .source import module_at

Handles = dict[Tensor, PackedParameter]


class PackedPart(NamedTuple):
    """The packed weights of one fused model, or those of a model's linear tier."""

    model: Any
    entries: Sequence[Entry]
    store: WeightStore
    target: Target


def make_handles(
    model: Any, entries: Sequence[Entry], store: WeightStore, target: Target, op_class: type[LinearOp] = LinearOp
) -> Handles:
    """Make a handle for each parameter that the store holds. The model is not changed."""
    op = op_class(target)
    return dict(pair for entry in entries for pair in _handles(model, entry, store, op, target))


def install_handles(model: Any, handles: Handles) -> None:
    """Replace the model's parameters by their handles, so that it keeps no second copy of a weight."""
    replace_parameters(model, handles)
    for owner in {model, traits.base_model(model)}:
        _use_fixed_hook_id(owner.register_state_dict_post_hook(unpack_state))
    for module in model.modules():
        packed_flags = {isinstance(weight, PackedParameter) for weight in module.parameters()}
        # In a module with both kinds of parameter, a change would get halfway before it failed.
        if module in (model, traits.base_model(model)) or len(packed_flags) > 1:
            _use_fixed_hook_id(module.register_load_state_dict_pre_hook(refuse_loading))
            RefuseCasting(module, "_apply").install()


def _use_fixed_hook_id(hook: RemovableHandle) -> None:
    """Give a hook the id -1. torch numbers hooks by a counter that each process starts afresh. After pickling, another
    hook could take this one's id, and equal models would have different fingerprints."""
    table: Any = hook.hooks_dict_ref()
    table[-1] = table.pop(hook.id)


def freeze_buffers(modules: Iterable[Any], device: torch.device) -> None:
    """Make the modules' buffers read-only. A fused stack never reads them again, so a change would go unnoticed."""
    for module in modules:
        for name, old in module._buffers.items():
            if old is not None and name not in rope.overwritten_attributes(module):
                copy = old.to(device, copy=True)
                module._buffers[name] = PackedParameter(Values(copy.detach), copy.shape, copy.dtype, copy.device, False)


def refuse_shards(*_: Any) -> None:
    """Refuse a rank's `state_dict`, as a pre-hook. It would otherwise wait for the other ranks to gather the embedding
    before it failed."""
    if not is_loading_adapter():
        _refuse_reading()


def _refuse_reading() -> NoReturn:
    raise RuntimeError("This rank holds only its shard of the block weights. Save or read the model before sharding.")


def _handles(
    model: Any, entry: Entry, store: WeightStore, op: LinearOp, target: Target
) -> Iterator[tuple[Tensor, PackedParameter]]:
    ref, dtype, start = entry.ref, store.precision.module_dtype, 0
    neighbours = GateUpCache() if entry.gated and len(ref.paths) == 2 else None

    def handle(old: Tensor, source: Callable[[], Tensor]) -> PackedParameter:
        return PackedParameter(Values(source), old.shape, dtype, target.device)

    def tensor_handle(old: Tensor, part: str, rows: range) -> PackedParameter:
        values = store.tensors[f"{entry.name}.{part}"]
        return handle(old, partial(_read_tensor, values, partial(_packed_rows, ref.order, rows), old.shape, dtype))

    for module in (module_at(model, path) for path in ref.paths):
        weight, bias = getattr(module, ref.parameter, None), getattr(module, "bias", None) if ref.bias else None
        matrices: list[Projection | Gathered] = []
        if ref.convolution and weight is not None:
            rows, matrix = range(len(weight)), store.matrices[entry.name]
            source = partial(_unpack_convolution, Projection(matrix, op), weight.shape, dtype)
            yield weight, handle(weight, source if entry.is_whole else _refuse_reading)
        elif (entry.is_matrix or entry.kind == "mapped") and weight is not None:
            outputs, experts = weight.shape[-1 if ref.transposed else -2], weight.shape[:-2].numel()
            rows = range(start, start + experts * outputs)
            if entry.kind == "mapped":
                matrices = [MappedProjection(store.tensors[f"{entry.name}.weight"], target)]
            elif entry.is_whole:
                parts = (
                    partial(_packed_rows, ref.order, rows[at : at + outputs]) for at in range(0, len(rows), outputs)
                )
                matrices = [Projection(store.matrices[entry.name], op, outputs, part, neighbours) for part in parts]
            elif entry.by_vocabulary:
                matrices = [whole_projection(store.matrices[entry.name], op, store.ranks, outputs)]
            operand = Operand(matrices, dtype, weight.dim() == 3, ref.transposed)
            yield weight, (packed := handle(weight, partial(_unpack, operand, matrices)))
            packed.operand = operand if matrices else None
        elif (sized := bias if weight is None else weight) is not None:
            rows = range(start, start + (sized.numel() if entry.kind == "norm" else len(sized)))
            if weight is not None and ref.parameter not in module._buffers:
                yield weight, tensor_handle(weight, "weight", rows)
        else:
            continue
        if bias is not None:
            yield bias, (packed := tensor_handle(bias, "bias", rows))
            packed.bias_of = matrices[0] if matrices else None
        start = rows.stop


@lru_cache(maxsize=8)
def _inverse_order(order: tuple[range, ...]) -> Tensor:
    """Return, for each of the modules' stacked rows, the first packed row that holds it."""
    sources = torch.cat([torch.arange(run.start, run.stop, run.step, device="cpu") for run in order])
    inverse = sources.new_full((int(sources.max()) + 1,), len(sources))
    return inverse.scatter_reduce_(0, sources, torch.arange(len(sources), device="cpu"), "amin")


def _packed_rows(order: tuple[range, ...] | None, rows: range) -> Tensor:
    if order is None:
        return torch.arange(rows.start, rows.stop, device="cpu")
    return _inverse_order(order)[rows.start : rows.stop]


def _read_tensor(values: Tensor, rows: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return values[rows()].view(shape).to(dtype)


def _unpack_convolution(matrix: Projection, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return matrix.unpack(dtype).view(shape[0], *shape[2:], shape[1]).movedim(-1, 1).contiguous()


def _unpack(operand: Operand, projections: Sequence[Projection | Gathered]) -> Tensor:
    if not projections:
        _refuse_reading()
    matrices = [matrix.unpack(operand.dtype) for matrix in projections]
    values = torch.stack(matrices) if operand.stacked else matrices[0]
    return values.mT.contiguous() if operand.transposed else values
