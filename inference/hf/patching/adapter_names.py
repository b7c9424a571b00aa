"""PEFT's `adapter_names`, which chooses an adapter for each row of a call.

PEFT hands the names to its layers through hooks, which every thread would see, and which stay if the call raises. On a
converted model they are kept in a context variable instead, where the fused stacks and PEFT's layers both find them.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from .peft_layers import find_peft_layers

NO_ADAPTER = "__base__"
HOOK_ID = -1  # torch counts its ids from 0 in each process, so one of those could be taken after unpickling.
_ID_ARGUMENTS = "input_ids", "inputs"
T = TypeVar("T")


@dataclass(frozen=True)
class AdapterNames:
    model: Any
    names: tuple[str, ...]
    copies: int
    """How many beams or returned sequences `generate` makes of each row."""
    layers: frozenset[Any]
    """PEFT's layers in the model that was called. Another model, such as an assistant, is not affected."""

    def check_exist(self) -> None:
        for name in sorted({*self.names} - {NO_ADAPTER}):
            if not any(_has_adapter(layer, name) for layer in self.layers):
                raise ValueError(f"adapter_names has {name!r}, but the model has no LoRA adapter of that name")

    def check_rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check the number of names against the token ids among these arguments, if there are any."""
        ids = next((value for value in (*args[:1], *map(kwargs.get, _ID_ARGUMENTS)) if value is not None), None)
        is_batch = isinstance(ids, list) or (isinstance(ids, torch.Tensor) and ids.dim() == 2)
        if ids is not None and is_batch and len(ids) not in (len(self.names), len(self.names) * self.copies):
            raise ValueError(f"adapter_names has {len(self.names)} names, but the input has {len(ids)} rows")


_current: ContextVar[AdapterNames | None] = ContextVar("adapter_names", default=None)


def names_for(layer: Any) -> AdapterNames | None:
    """Return the names of the call that is running, if it has some for this layer's model."""
    current = _current.get()
    return current if current is not None and layer in current.layers else None


def check_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Check the running call's names when it reaches its model. A `PeftModel` hands them over without the input."""
    if (current := _current.get()) is not None and current.model is module:
        current.check_rows(args, kwargs)


def for_rows(choices: Sequence[T], rows: int, is_expanded: bool = False) -> list[T]:
    """Return a choice for each of a layer's rows, given one for each of the running call's names. Equal choices fit any
    number of rows, such as a vision tower's tiles. If the rows are known to be expanded into their copies, fewer must
    not pass for the call's own: Whisper drops the rows that have ended."""
    if len(set(choices)) <= 1:
        return [*choices[:1]] * rows
    expanded_rows = len(choices) * (current.copies if (current := _current.get()) else 1)
    if rows != expanded_rows and (is_expanded or rows != len(choices)):
        raise ValueError(
            f"adapter_names has {len(choices)} names, but a layer with an adapter has {rows} rows of input"
        )
    return [choice for choice in choices for _ in range(rows // len(choices))]


def choosing(model: Any, names: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
    """Return the context for a call of `model` with these arguments and, unless they are None, these adapter names."""
    return nullcontext() if names is None else _choosing(model, names, args, kwargs)


@contextmanager
def _choosing(model: Any, names: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"adapter_names must be a list with a name or {NO_ADAPTER!r} for each row, not {names!r}")
    if model.training:
        raise ValueError("adapter_names cannot be used in training mode: call eval()")
    layers = frozenset(layer for _, _, layer in find_peft_layers(model) if _takes_names(layer))
    if layers and not hasattr(model, "peft_config"):
        raise ValueError(f"This {type(model).__name__} is only a part of its model: give adapter_names to a PeftModel")
    chosen = AdapterNames(model, tuple(names), _copies(model, args, kwargs), layers)
    chosen.check_exist()
    chosen.check_rows(args, kwargs)
    for layer in layers:
        if HOOK_ID not in layer._forward_pre_hooks:
            layer._forward_pre_hooks_with_kwargs[HOOK_ID] = True
            layer._forward_pre_hooks[HOOK_ID] = pass_names
    token = _current.set(chosen)
    try:
        yield
    finally:
        _current.reset(token)


def pass_names(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Give a layer that runs in torch the names of this thread's call, as a forward pre-hook."""
    if (current := names_for(layer)) is not None:
        kwargs["adapter_names"] = for_rows(current.names, len(args[0])) if args else list(current.names)


def _takes_names(layer: Any) -> bool:
    """Tell a LoRA layer, or a wrapper such as that of `modules_to_save`, from the layer of another method."""
    return "lora_A" in layer._modules or hasattr(type(layer), "_forward_wrapped")


def _has_adapter(layer: Any, name: str) -> bool:
    return "lora_A" in layer._modules and (name in layer.lora_A or name in layer.lora_embedding_A)


def _copies(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    configs = *args[1:2], kwargs.get("generation_config"), vars(model).get("generation_config")
    options = (
        [kwargs.get(name), *(getattr(config, name, None) for config in configs)]
        for name in ("num_beams", "num_return_sequences")
    )
    return max(next(filter(None, values), 1) for values in options)
