"""What a converted model sends to another process: its packed weights, and descriptions of all that runs on them.

The modules go through the caller's pickler, as a stock model's do. Nothing that belongs to the sending process goes
with them: the receiver builds its own ops and runners, under its own flags.

A pickler never sees a handle or a tensor that a kernel reads, since picklers have their own ideas about tensors: that
of `datasets` would unpack a handle, `torch.save` would write a whole slab for each view of it, and that of
`torch.multiprocessing` would move the memory from under a recorded plan. It is given a `_StandIn` for each.
"""

import copy
import copyreg
import ctypes
import dataclasses
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, SupportsIndex
from weakref import WeakValueDictionary

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ... import env
from ...config import Execution
from ...distributed.ranks import Ranks
from ...engine.linear_tier import LinearTier
from ...engine.runner import Runner
from ...engine.shared import SharedEngine
from ...engine.wrapper import without_calibration_batches
from ...families.family import Family
from ...layers.transformer import Transformer
from ...layers.vocabulary import MappedProjection
from ...ops.plan.linear import LinearOp
from ...ops.plan.projection import GateUpCache, Projection
from ...runtime import backend
from ...runtime.target import Target
from ...spec import ModelSpec, StackSpec
from ...system import threads
from ...system.huge_pages import Slabs
from ...weights.formats import WeightFormat
from ...weights.packed import MixedWeight, PackedWeight, Packer
from ...weights.precision import FORMATS
from ...weights.store import WeightStore
from .parameter import PackedParameter, Values

_CACHE_LINE = 64
_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


class HandleTable(dict[str, Any]):
    """A dict whose handles are pickled packed. A handle that is pickled by itself becomes an ordinary tensor."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> _Reduced:
        return HandleTable, ({name: _stand_in(value) if _is_weight(value) else value for name, value in self.items()},)

    def __copy__(self) -> "HandleTable":
        return HandleTable(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HandleTable":
        return HandleTable({name: copy.deepcopy(value, memo) for name, value in self.items()})


def install_tables(model: nn.Module) -> None:
    """Turn each module's parameter and buffer dicts into `HandleTable`s. Call this after all handles are installed."""
    for attributes in map(vars, model.modules()):
        for name in "_parameters", "_buffers":
            if any(map(_is_weight, attributes[name].values())):
                attributes[name] = HandleTable(attributes[name])


def _is_weight(value: Any) -> bool:
    return isinstance(value, PackedParameter) and not value._lazy_values.derived


def _versions() -> str:
    ours = sys.modules["inference"].__version__  # The package's root lies above this file in the order of imports.
    return f"fused-inference {ours} and transformers {transformers.__version__}"


class _Sender:
    """Unpickles as a `_Receiver`. There is one sender, so each pickle has exactly one receiver."""

    def __reduce__(self) -> _Reduced:
        return _Receiver, (_versions(),)


_SENDER = _Sender()


class _Receiver:
    def __init__(self, versions: str) -> None:
        if versions != _versions():
            raise RuntimeError(
                f"This converted model was pickled under {versions}, and this process has {_versions()}. A pickle only "
                "carries a model between processes of the same versions: to store one, use the engine's save_packed()."
            )
        self._flags, self._slabs = env.read(), Slabs()
        self._packer_and_op: dict[torch.device, tuple[Packer, LinearOp]] = {}

    def _target(self, device: torch.device) -> Target:
        return Target(device, self._flags)

    def _packer_and_op_on(self, device: torch.device) -> tuple[Packer, LinearOp]:
        if device not in self._packer_and_op:
            self._packer_and_op[device] = Packer.for_target(self._target(device)), LinearOp(self._target(device))
        return self._packer_and_op[device]

    @torch.inference_mode(False)
    def tensor(self, sent: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Rebuild a tensor. Read-only memory, as in Ray's object store, is shared if it is aligned for the kernels."""
        backend.check_present(device)
        data = sent if isinstance(sent, Tensor) else _as_tensor(sent)
        is_read_only = isinstance(sent, np.ndarray) and not sent.flags.writeable
        if is_read_only and device.type == "cpu" and data.data_ptr() % _CACHE_LINE == 0:
            return data.view(dtype).view(shape)
        in_panels = device.type == "cpu" and len(shape) == 4
        tensor = self._slabs.take(shape, dtype) if in_panels else torch.empty(shape, dtype=dtype, device=device)
        _bytes(tensor).copy_(data)
        return tensor

    @torch.inference_mode(False)
    def matrix(self, fields: dict[str, Any]) -> PackedWeight:
        """Rebuild a packed matrix, in the layout that this process's back end reads."""
        sent = (MixedWeight if "pieces" in fields else PackedWeight)(**fields)
        weight = self._packer_and_op_on(sent.data.device)[0].adopt(sent)
        return weight.with_bias(None if sent.bias is None else sent.layout.layer_order(sent.bias))

    def projection(self, weight: PackedWeight, *arguments: Any) -> Projection:
        return Projection(weight, self._packer_and_op_on(weight.data.device)[1], *arguments)

    def mapped_projection(self, table: Tensor) -> MappedProjection:
        return MappedProjection(table, self._target(table.device))

    @torch.inference_mode(False)
    def runner(
        self, store: WeightStore, spec: ModelSpec, device: torch.device, bias: Tensor | None, config: Execution
    ) -> Runner:
        return Runner(Transformer(spec, store, self._target(device), bias), config)

    def tier(self, device: torch.device, fields: dict[str, Any]) -> LinearTier:
        return LinearTier(**fields, target=self._target(device))

    def handle(self, arguments: tuple[Any, ...], operand: Any, bias_of: Any) -> PackedParameter:
        handle = PackedParameter(*arguments)
        handle.operand, handle.bias_of = operand, bias_of
        return handle


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _as_tensor(array: np.ndarray) -> Tensor:
    """View an array's bytes as a tensor. `torch.from_numpy` would warn about a read-only array."""
    memory: Any = (ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data)
    memory.owner = array
    return torch.frombuffer(memory, dtype=torch.uint8)


class _StandIn:
    """Unpickles as the handle, the matrix or the tensor that it holds."""

    def __init__(self, value: Tensor | PackedWeight) -> None:
        self._value = value

    def __reduce_ex__(self, protocol: SupportsIndex) -> _Reduced:
        value = self._value
        if isinstance(value, PackedParameter):
            arguments = value._lazy_values, value.shape, value.dtype, value.device, value._is_param
            return _Receiver.handle, (_SENDER, arguments, value.operand, value.bias_of)
        if isinstance(value, PackedWeight):
            pieces = {"pieces": tuple(map(_stand_in, value.pieces))} if isinstance(value, MixedWeight) else {}
            return _Receiver.matrix, (_SENDER, _stand_ins(_fields(value)) | pieces)
        array = _bytes(value).numpy(force=True)
        # Protocol 2, which `torch.save` uses, would encode an array's bytes as text. This tensor holds only them.
        sent = torch.from_numpy(array) if int(protocol) < 3 else array
        return _Receiver.tensor, (_SENDER, sent, tuple(value.shape), value.dtype, value.device)


_live_stand_ins: WeakValueDictionary[int, _StandIn] = WeakValueDictionary()
_lock = threads.fork_safe_lock()


def _stand_in(value: Any) -> Any:
    """Return the stand-in for a tensor or a matrix. A value has the same stand-in for as long as a pickler remembers
    it, so that shared values are still shared after unpickling."""
    if isinstance(value, Tensor | PackedWeight):
        with _lock:
            return _live_stand_ins.setdefault(id(value), _StandIn(value))
    return _stand_ins(value) if isinstance(value, dict) else value


def _stand_ins(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _stand_in(value) for name, value in values.items()}


def _fields(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass, without its cached properties."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _reduce_dataclass(value: Any) -> _Reduced:
    return type(value), tuple(_stand_ins(_fields(value)).values())


def _reduce_values(values: Values) -> _Reduced:
    source = values._source
    return Values, (partial(source.func, *map(_stand_in, source.args)) if isinstance(source, partial) else source,)


def _reduce_projection(projection: Projection) -> _Reduced:
    return _Receiver.projection, (
        _SENDER,
        _stand_in(projection.weight),
        projection.outputs,
        projection._rows,
        projection._neighbours,
    )


def _reduce_runner(runner: Runner) -> tuple[Any, ...]:
    model, head = runner.model, runner.model.biased_head
    bias = None if head is None or head is model.head or head.bias is None else head.layout.layer_order(head.bias)
    config = without_calibration_batches(runner.config)
    arguments = _SENDER, model.store, model.spec, runner.device, _stand_in(bias), config
    return _Receiver.runner, arguments, {"draft_model": runner.draft_model}


def _reduce_tier(tier: LinearTier) -> _Reduced:
    fields = _fields(tier)
    return _Receiver.tier, (_SENDER, fields.pop("target").device, fields)


def _reduce_ranks(ranks: Ranks) -> _Reduced:
    if ranks.size > 1:
        raise TypeError(
            f"A model that is sharded over {ranks.size} ranks cannot be pickled: this one holds only its part. Convert "
            "it with mp_size=1, or have each process open it with inference.from_pretrained."
        )
    return Ranks, ()


def _format_by_name(name: str) -> WeightFormat:
    """Return the one instance of a format, since formats are compared by identity."""
    return FORMATS[name]


_REDUCERS: dict[type, Callable[[Any], _Reduced]] = {
    Values: _reduce_values,
    Projection: _reduce_projection,
    MappedProjection: lambda mapped: (_Receiver.mapped_projection, (_SENDER, _stand_in(mapped.weight.data))),
    GateUpCache: lambda _: (GateUpCache, ()),
    Runner: _reduce_runner,
    SharedEngine: lambda engine: (SharedEngine, (engine.runner,)),
    LinearTier: _reduce_tier,
    Ranks: _reduce_ranks,
    **dict.fromkeys([WeightStore, Family, StackSpec], _reduce_dataclass),
    **dict.fromkeys(map(type, FORMATS.values()), lambda format: (_format_by_name, (format.name,))),
}
for _class, _reducer in _REDUCERS.items():
    copyreg.pickle(_class, _reducer)
