"""The towers of a multimodal model whose text stack is fused. Many users never call them, so they cost nothing until
then: each weight becomes a handle on the checkpoint's mapped file, and is packed or cast when a forward first uses it.

The blocks of a known vision tower are fused (`tower_blocks.py`). All else keeps its forward, on packed linear layers.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ... import env
from ...cached import cached_property
from ...distributed.ranks import Ranks
from ...families import multimodal
from ...families.family import UnsupportedModel
from ...ops.plan.linear import LinearOp
from ...ops.plan.projection import Projection
from ...runtime.target import Target
from ...weights.entries import Entry
from ...weights.precision import Precision
from ...weights.quantized import INT8
from ...weights.source import TensorSource
from ...weights.store import pack
from ..patching import dtype_boundary
from ..patching.parameter import PackedParameter, Values
from ..patching.products import Operand
from . import layers
from .casting import Casting
from .handles import Handles
from .origin import Origin
from .quantizing import FormatSelector
from .source import module_at
from .tower_blocks import TowerConversion


class Towers:
    """The constructor makes the handles. Only `install` changes the model."""

    def __init__(
        self, origin: Origin, precision: Precision, target: Target, quantizing: FormatSelector, self_check: bool
    ) -> None:
        self._model = model = origin.model
        self.modules = multimodal.towers(model)
        # No calibration input reaches a tower, and 4 bits without calibration would be too coarse.
        weights = INT8 if precision.weights.quantized else precision.weights
        self._precision = replace(precision, weights=weights, widened=layers.computes_in_fp32(precision, target))
        self._casting = Casting(model, origin.dtype, self._precision, target.device)
        self.handles: Handles = {
            weight: self._handle(name, weight, origin.owns_weights, target.device)
            for path, tower in self.modules.items()
            for name, weight in layers.own_parameters(tower, path)
        }
        entries = layers.linear_entries(model, layers.min_elements_to_pack(model, precision, target))
        in_towers = [entry for weight, entry in entries.items() if weight in self.handles]
        for entry in quantizing.apply_keep_precision(Origin(model), in_towers):
            if type(layer := module_at(model, entry.ref.paths[0])) is nn.Linear:
                self._multiply_packed(layer, entry, target)
        self._fused: list[TowerConversion] = []
        self.descriptions: list[str] = []
        """For each tower that is a model of its own, its path and whether it is fused."""
        for path, tower in self.modules.items():
            if isinstance(tower, PreTrainedModel):
                self.descriptions.append(f"{path} {self._fuse(tower, target, quantizing, self_check)}")
        wrapper = origin.family().wrapper
        self._packs_now = wrapper is not None and wrapper.loads_towers
        origin.release_pages()  # The files now stay mapped, with all that was read of the text model.

    def _fuse(self, tower: Any, target: Target, quantizing: FormatSelector, self_check: bool) -> str:
        try:
            self._fused.append(TowerConversion(tower, self._precision, target, quantizing, self_check, _read_stored))
        except UnsupportedModel as error:
            return f"has only packed linear layers ({str(error).rstrip('.')})"
        return "is fused"

    def _handle(self, name: str, weight: Tensor, owned: bool, device: torch.device) -> PackedParameter:
        precision, stored = self._precision, self._casting.dtype_of(name, weight)
        dtype = precision.module_dtype if stored == precision.dtype else stored
        # The user may have written to a mapped file's pages, and one tensor left there would keep them all in memory.
        original = weight.detach() if owned else weight.detach().to(dtype=stored, copy=True)
        return PackedParameter(TowerValues(original, stored, dtype, device), weight.shape, dtype, device)

    def _multiply_packed(self, layer: nn.Linear, entry: Entry, target: Target) -> None:
        weight, bias = self.handles[layer.weight], self.handles.get(layer.bias)
        if self._casting.dtype_of(entry.name, layer.weight) == self._precision.dtype:
            values = cast(TowerValues, weight._lazy_values), None if bias is None else bias._lazy_values
            rows = _PackedOnFirstUse(*values, entry, self._precision, target)
            weight.operand = Operand([rows], weight.dtype)
            if bias is not None:
                bias.bias_of = rows

    def install(self) -> None:
        """Call this after the handles have been installed, and before the forwards start to watch the model."""
        model, children = self._model, self._model.base_model._modules
        # transformers takes a model's dtype from its first parameter, which must not be a widened tower's.
        for name in [name for name in children if name != multimodal.text_model_name(model.base_model)]:
            children[name] = children.pop(name)
        for path, tower in self.modules.items():
            for name, module in tower.named_modules(prefix=path):
                buffers = {key: buffer for key, buffer in module._buffers.items() if buffer is not None}
                module._buffers.update({key: self._casting.copy(f"{name}.{key}", x) for key, x in buffers.items()})
            if self._precision.widened:
                dtype_boundary.install(tower, self._precision.dtype, (), self._casting.fp32_modules(model))
        for conversion in self._fused:
            conversion.install(self._packs_now)


class TowerValues(Values):
    """A tower's weight, which is rounded to `stored` and then converted to `dtype` when it is read."""

    def __init__(self, original: Tensor, stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(partial(_convert, original, stored, dtype, device))
        self._original, self._formats = original, (stored, dtype, device)

    def as_stored(self) -> Tensor:
        return self._original.to(self._formats[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return TowerValues, (self.as_stored().clone(), *self._formats)  # A view would bring its whole file.


def _convert(original: Tensor, stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    return original.to(device, stored).to(dtype)


def _read_stored(handle: Tensor) -> Tensor:
    return cast(TowerValues, cast(PackedParameter, handle)._lazy_values).as_stored()


def stored_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the towers' weights by name, as a packed folder holds them."""
    handles = ((name, weight) for name, weight in model.named_parameters() if isinstance(weight, PackedParameter))
    return {name: values.as_stored() for name, x in handles if isinstance(values := x._lazy_values, TowerValues)}


class _PackedOnFirstUse:
    """The `Rows` of a tower's linear layer."""

    def __init__(
        self, values: TowerValues, bias: Values | None, entry: Entry, precision: Precision, target: Target
    ) -> None:
        self._values, self._bias = values, bias
        self._entry, self._precision, self._target = entry, precision, target
        (self.outputs, self.inputs), self.device = values._original.shape, target.device

    def __call__(self, x: Tensor, dtype: torch.dtype, bias: Tensor | None = None, packed_bias: bool = False) -> Tensor:
        return self._projection(x, dtype, self._bias.read() if packed_bias and self._bias else bias)

    def gather(self, rows: Tensor) -> Tensor:
        return self._projection.gather(rows)

    @cached_property
    def _projection(self) -> Projection:
        entry, target = self._entry, self._target
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            source = TensorSource({entry.name: self._values.as_stored()}, {})
            store = pack([entry], source, self._precision, Ranks(), target)
            return Projection(store.matrices[entry.name], LinearOp(target))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._values, self._bias, self._entry, self._precision, self.device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """The receiver of a pickle packs the matrix again, under its own flags."""
        values, bias, entry, precision, device = state
        _PackedOnFirstUse.__init__(self, values, bias, entry, precision, Target(device, env.read()))
