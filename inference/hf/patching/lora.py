"""Reads PEFT's LoRA layers in a fused stack, and gives the packed adapters that a call's rows have."""

import time
import weakref
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from torch import nn

from ...batching.adapters import Adapter
from ...engine.runner import Runner
from ...weights.adapter import AdapterPacker, Update
from ...weights.entries import model_entries
from . import adapter_names
from .adapter_names import NO_ADAPTER
from .peft_layers import variant_of
from .watch import Watch

_OUR_HOOKS = {adapter_names.HOOK_ID}
_SWITCH_SECONDS = 1.0


class UnfusedAdapter(Exception):
    """The call's adapters need PEFT's own forward. The message describes them."""


class _Reading:
    """What the layers add for one adapter name, or for the active adapters, at one moment."""

    def __init__(self) -> None:
        self.updates: dict[str, list[Update]] = {}
        """By the module's path in the spec."""
        self.owners: dict[str, nn.Module] = {}
        """For each adapter that takes part, one of its modules, which PEFT drops when it deletes the adapter."""
        self.switches: list[tuple[bool, tuple[str, ...]]] = []
        """For each layer, whether it is disabled and, unless the call names its adapter, which ones are active."""

    def digest(self) -> str:
        """Hash every weight. Nothing cheaper is safe: a write through `.data`, as in a hot swap, leaves no trace."""
        updates = [update for updates in self.updates.values() for update in updates]
        arrays = [_as_array(tensor) for a, b, _ in updates for tensor in (a, b)]
        numbers = [update.scaling for update in updates] + [*map(len, self.updates.values()), *map(len, arrays)]
        state = xxhash.xxh3_128(np.array(numbers + [array.dtype.num for array in arrays]).data)
        for part in " ".join(self.updates).encode(), *arrays:
            state.update(part)  # type: ignore[arg-type]
        return state.hexdigest()


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a contiguous array of the tensor's bits. It shares the memory of an ordinary tensor on the CPU."""
    bits = tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return np.ascontiguousarray(bits.numpy(force=True))


class StackLora:
    """The LoRA adapters of one stack. PEFT's layers stay the only record of them, and are read at every call."""

    def __init__(self, body: nn.Module, prefix: str, runner: Runner, watch: Watch) -> None:
        """`prefix` leads from where the spec's paths start to `body`, whose `watch` finds the layers."""
        self._prefix, self._runner, self._watch = f"{prefix}." if prefix else "", runner, watch
        modules = dict(body.named_modules(prefix=prefix, remove_duplicate=False))
        self._outputs = {
            path: weight.shape[entry.ref.transposed]
            for entry in model_entries(runner.model.spec)
            for path in entry.ref.paths
            if entry.is_matrix and (weight := getattr(modules.get(path), "weight", None)) is not None
        }
        self._reset()

    def _reset(self) -> None:
        self._packer: AdapterPacker | None = None
        self._packed: WeakKeyDictionary[nn.Module, dict[tuple[str, ...], Adapter]] = WeakKeyDictionary()
        self._lasting_switches: set[tuple[object, ...]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_packer", "_packed", "_lasting_switches")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def refresh(self, body: nn.Module) -> None:
        """Ask the watch, for a caller that runs the stack without its forward."""
        if reason := self._watch.fallback_reason(body):
            raise UnfusedAdapter(reason)

    def fallback_reason(self) -> str | None:
        """Describe the running call's adapters, or the active ones, if they cannot be fused. Ask the watch first."""
        try:
            for name in dict.fromkeys(self._names()):
                self._read(name, False)
        except UnfusedAdapter as error:
            return str(error)
        return None

    def choose(self, needs_gradients: bool = False) -> list[Adapter | None]:
        """Return the adapter for each of the running call's `adapter_names`, or else one for all rows. The list is
        empty if no row has any. Ask the watch first. With `needs_gradients`, a trainable adapter is refused."""
        if not (names := self._names()):
            return []
        adapters = {name: self.adapter(name, needs_gradients) for name in dict.fromkeys(names)}
        if (chosen := self._chosen()) is not None:
            chosen.check_exist()  # Another thread may have deleted one since the call began.
        return [adapters[name] for name in names] if any(adapters.values()) else []

    def adapter(self, name: str | None, needs_gradients: bool = False) -> Adapter | None:
        """Return the adapter of this name as it is now. None stands for the active adapters."""
        packed = None
        while (reading := self._read_between_switches(name, needs_gradients)).updates:
            digest, versions = reading.digest(), self._packed.setdefault(next(iter(reading.owners.values())), {})
            # A new packing counts once a second reading agrees, since another thread may be loading or switching.
            for known in versions.get(names := tuple(reading.owners)), packed:
                if known is not None and known.digest == digest:
                    if names not in versions:
                        self._forget_with_any_owner(reading)
                    versions[names] = known
                    return known
            packed = self._get_packer().pack(digest, reading.updates)
        return None

    def _forget_with_any_owner(self, reading: _Reading) -> None:
        """A sum of adapters is kept under its first one, but must also go when another is deleted."""
        first, *others = reading.owners.values()
        for owner in others:
            weakref.finalize(owner, _forget, weakref.ref(self._packed), weakref.ref(first), tuple(reading.owners))

    def _read_between_switches(self, name: str | None, needs_gradients: bool) -> _Reading:
        """PEFT switches one layer after another, so wait while they disagree. If that lasts, the user has set them."""
        deadline = time.monotonic() + _SWITCH_SECONDS
        while True:
            reading = self._read(name, needs_gradients)
            if len(set(reading.switches)) < 2 or tuple(reading.switches) in self._lasting_switches:
                return reading
            if time.monotonic() > deadline:
                self._lasting_switches.add(tuple(reading.switches))
            time.sleep(0.001)

    def _get_packer(self) -> AdapterPacker:
        if self._packer is None:
            model = self._runner.model
            pieces = {"layer_inputs.project": model.layer_inputs.pieces} if model.layer_inputs else {}
            self._packer = AdapterPacker(model.spec, model.store, model.target, self._outputs, pieces)
        return self._packer

    def _chosen(self) -> adapter_names.AdapterNames | None:
        return next(filter(None, map(adapter_names.names_for, self._watch.lora_layers.values())), None)

    def _names(self) -> tuple[str | None, ...]:
        if not self._watch.lora_layers:
            return ()
        return (None,) if (chosen := self._chosen()) is None else chosen.names

    def _read(self, name: str | None, needs_gradients: bool) -> _Reading:
        """Follow the branches of the forward of PEFT's `lora.Linear`."""
        reading, layers = _Reading(), self._watch.lora_layers
        _check_forward(layers)
        for path, layer in layers.items():
            attributes = vars(layer)  # A module's own attribute lookup is slow, and this runs at every call.
            is_hooked = attributes["_forward_hooks"] or attributes["_forward_pre_hooks"].keys() - _OUR_HOOKS
            if is_hooked or "forward" in attributes:
                raise UnfusedAdapter(f"a hook or a patched forward on the LoRA layer {path}")
            is_disabled, is_merged = attributes["_disable_adapters"], attributes["merged_adapters"]
            names = attributes["_active_adapter"] if name is None else name
            names = (names,) if isinstance(names, str) else tuple(names)
            reading.switches.append((is_disabled, names))
            if is_merged and (is_disabled or name is not None):
                raise UnfusedAdapter("an adapter that was merged into the weights, but not unloaded")
            if is_disabled or is_merged or name == NO_ADAPTER:
                continue
            for active in names:
                if (update := _read_update(path, attributes, active, reading)) is None:
                    continue
                if needs_gradients and (update.a.requires_grad or update.b.requires_grad):
                    raise UnfusedAdapter(f"a gradient through the adapter {active!r} (use torch.no_grad())")
                reading.updates.setdefault(self._prefix + path, []).append(update)
        if reading.updates and (others := reading.updates.keys() - self._get_packer().paths):
            raise UnfusedAdapter(f"a LoRA adapter on {min(others)}")
        return reading


def _forget(packed_ref: Any, owner_ref: Any, names: tuple[str, ...]) -> None:
    if (packed := packed_ref()) is not None and (owner := owner_ref()) is not None:
        packed.get(owner, {}).pop(names, None)


def _check_forward(layers: Mapping[str, Any]) -> None:
    for cls in {*map(type, layers.values())}:
        if getattr(vars(cls).get("forward"), "__globals__", {}).get("__name__") != cls.__module__:
            raise UnfusedAdapter("a replaced forward of PEFT's LoRA layers")


def _read_update(path: str, attributes: dict[str, Any], name: str, reading: _Reading) -> Update | None:
    """Return one adapter's update in the layer that has these attributes, or None if it has none there."""
    parts, scaling = attributes["_modules"], attributes["scaling"].get(name)
    a, b = parts["lora_A"]._modules.get(name), parts["lora_B"]._modules.get(name)
    if a is None or b is None or scaling is None:
        return None
    if variant := variant_of(attributes, name):
        raise UnfusedAdapter(f"the adapter {name!r}, which has {variant}")
    dropout = parts["lora_dropout"]._modules.get(name)
    if type(dropout) is not nn.Identity and getattr(dropout, "training", False):
        raise UnfusedAdapter(f"the dropout of the adapter {name!r} in training mode (call eval())")
    reading.owners.setdefault(name, a)
    return Update(_weight_of(a, path), _weight_of(b, path), float(scaling))


def _weight_of(module: nn.Module, path: str) -> torch.Tensor:
    attributes = vars(module)
    is_hooked = attributes["_forward_hooks"] or attributes["_forward_pre_hooks"] or "forward" in attributes
    if type(module) is not nn.Linear or is_hooked:
        raise UnfusedAdapter(f"a hook or a replaced module inside the LoRA layer {path}")
    if (weight := attributes["_parameters"]["weight"]).is_meta:
        raise UnfusedAdapter(f"an adapter whose weights are not loaded, in {path}")
    return weight
