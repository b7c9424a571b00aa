"""Finds a checkpoint's multi-token prediction (MTP) head, which transformers drops on loading, and packs it.

A head only guesses, so a wrong or a stale one costs a little time and changes no result.
"""

import json
import os
import re
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ...runtime.target import Target
from ...spec import Ref, StackSpec
from ...spec.mtp import mtp_stack
from ...system.resident import MappedPages
from ...weights.entries import HEAD, Entry
from ...weights.entries.mtp import MTP, MTP_INPUTS, mtp_entries
from ...weights.joined import Joined
from ...weights.source import TensorSource
from ...weights.store import WeightStore, check_memory, pack
from .source import ROOT, module_at, read_model

FindFile = Callable[[str], Path | None]
"""Returns the path of one of a checkpoint's files, or None if it has no such file."""
_Fetch = Callable[[str, torch.Size], torch.Tensor]
"""Returns the tensor of a name, which must have the given shape."""
_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16


class _Naming(NamedTuple):
    """The names that checkpoints of one kind give to a head's modules, after a common prefix."""

    prefix: str
    """A regular expression."""
    embedding_norm: str
    hidden_norm: str
    project: str
    final_norm: str
    layer: str
    """The prefix of the layer's modules. Below it they are named as in the model's own layers."""


_NAMINGS = (
    _Naming(r"(?:model\.)?mtp\.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "layers.0."),  # Qwen
    _Naming(
        r"model\.(?:language_model\.)?layers\.\d+\.", "enorm", "hnorm", "eh_proj", "shared_head.norm", ""
    ),  # DeepSeek
)


def add_mtp_head(
    store: WeightStore, model: StackSpec, target: Target, read: Callable[[StackSpec, list[Entry]], TensorSource | None]
) -> None:
    """Pack the head that `read` finds, if any, into the model's store. A head that cannot be used causes a warning."""
    if (stack := mtp_stack(model)) is None or HEAD not in store.matrices or store.ranks.size > 1:
        return
    entries = mtp_entries(stack, store.precision)
    try:
        if (weights := read(stack, entries)) is None:
            return
        check_memory(entries, weights, store.precision, store.ranks, target)
        head = pack(entries, weights, store.precision, store.ranks, target)
    except (ValueError, OSError, SafetensorError, MemoryError, torch.OutOfMemoryError) as error:
        warnings.warn(
            f"The checkpoint's multi-token prediction head is left out: {str(error).rstrip('.')}. The model gives the "
            "same tokens without it, but drafts only by prompt lookup.",
            stacklevel=2,
        )
        return
    store.matrices |= {MTP + name: matrix for name, matrix in head.matrices.items()}
    store.tensors |= {MTP + name: tensor for name, tensor in head.tensors.items()}


def find_on_disk(name_or_path: str, file: str) -> Path | None:
    """Find a file in a local folder or in the hub's cache. This never downloads."""
    found: Any = os.path.join(name_or_path, file)
    if not os.path.isdir(name_or_path):
        found = None
        with suppress(ValueError, OSError):  # It is not the name of a repository either.
            found = try_to_load_from_cache(name_or_path, file) if name_or_path else None
    return Path(found) if isinstance(found, str) and os.path.isfile(found) else None


def read_mtp_head(
    model: Any, stack: StackSpec, entries: list[Entry], dtype: torch.dtype, find: FindFile
) -> TensorSource | None:
    """Return the weights of the head in a checkpoint's files, which stay mapped. Return None if it has no head."""
    files, mapped = _files_by_tensor(find), []

    @cache
    def opened(file: str) -> Any:
        if (path := find(file)) is None:
            raise ValueError(f"its file {file} is missing")
        return safe_open(path, "pt")

    def get_tensor(name: str) -> torch.Tensor:
        mapped.append(tensor := opened(files[name]).get_tensor(name))
        return tensor

    def read(values: torch.Tensor) -> torch.Tensor:
        pages().reading(values.nbytes)
        return values.to(dtype)

    pages = cache(lambda: MappedPages(mapped))  # All tensors have been mapped before the first is read.
    return mtp_head_among(model, stack, entries, files, get_tensor, read)


def mtp_head_among(
    model: Any,
    stack: StackSpec,
    entries: list[Entry],
    names: Collection[str],
    get_tensor: Callable[[str], torch.Tensor],
    read: Callable[[torch.Tensor], torch.Tensor],
) -> TensorSource | None:
    """Return the weights of the head among the tensors with these `names`, or None if they include no head. Every piece
    that is taken from them passes through `read`."""
    if (found := _find_head(names)) is None:
        return None
    naming, prefix = found

    def fetch(name: str, shape: torch.Size) -> torch.Tensor:
        if prefix + name not in names and len(shape) == 3:
            return _join_experts(fetch, name, shape)
        if (name := prefix + name) not in names:
            raise ValueError(f"{name} is missing")
        tensor = get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in _FLOATS:
            raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not floating {list(shape)}")
        return tensor

    return read_model(*_head_modules(model, stack, entries, naming, fetch), read)


def expected_mtp_head(model: Any, stack: StackSpec, entries: list[Entry]) -> TensorSource:
    """Return weights without values, which have the names and the shapes of those of the model's head."""
    return read_model(
        *_head_modules(model, stack, entries, _NAMINGS[0], lambda name, shape: torch.empty(shape, device="meta"))
    )


def _files_by_tensor(find: FindFile) -> dict[str, str]:
    """Map the checkpoint's tensors to their files. The model has been loaded already, so if these cannot be read, they
    are not its checkpoint."""
    with suppress(ValueError, LookupError, TypeError, OSError, SafetensorError):
        if path := find(SAFE_WEIGHTS_NAME):
            with safe_open(path, "pt") as file:
                return dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
        if path := find(SAFE_WEIGHTS_INDEX_NAME):
            return dict(json.loads(path.read_bytes())["weight_map"])
    return {}


def _find_head(names: Collection[str]) -> tuple[_Naming, str] | None:
    """Return the naming and the prefix of the checkpoint's first head. One tensor of its input is evidence enough."""
    for naming in _NAMINGS:
        inputs = "|".join((naming.embedding_norm, naming.hidden_norm, naming.project))
        matches = filter(None, map(re.compile(rf"({naming.prefix})(?:{inputs})\.weight").fullmatch, names))
        if prefixes := {match[1] for match in matches}:
            return naming, min(prefixes, key=lambda prefix: (len(prefix), prefix))
    return None


def _head_modules(
    model: Any, stack: StackSpec, entries: list[Entry], naming: _Naming, fetch: _Fetch
) -> tuple[Any, list[Entry]]:
    """Return a stand-in for a model that has the head's modules, and the entries with their paths in it.

    The head's layer must have each tensor that the model's own layer has, in the same shape."""
    width, modules = stack.hidden_size, {}
    norms = {
        "embedding_input.norm": naming.embedding_norm,
        "hidden_input.norm": naming.hidden_norm,
        "final_norm": naming.final_norm,
    }
    for name, path in norms.items():
        modules[name] = SimpleNamespace(weight=fetch(f"{path}.weight", torch.Size([width])))
    halves = fetch(f"{naming.project}.weight", torch.Size([width, 2 * width])).split(width, dim=1)
    for name, half in zip(MTP_INPUTS, halves, strict=True):
        modules[f"{name}_input.project"] = SimpleNamespace(weight=half)

    refs = [Ref((entry.name,)) if entry.name in modules else entry.ref for entry in entries]
    paths = {path for entry in entries if entry.name not in modules for path in entry.ref.paths}
    levels = zip(*(path.split(".") for path in paths), strict=False)
    layer_depth = next(depth for depth, names in enumerate(levels) if len(set(names)) > 1)
    for path in sorted(paths):
        module, local_path = module_at(model, path), "".join(f"{part}." for part in path.split(".")[layer_depth:])
        shapes = {name: tensor.shape for name, tensor in module.state_dict(keep_vars=True).items() if "." not in name}
        tensors = {name: fetch(naming.layer + local_path + name, shape) for name, shape in shapes.items()}
        modules[path] = SimpleNamespace(**tensors)
    rooted = (replace(ref, paths=tuple(ROOT + path for path in ref.paths)) for ref in refs)
    stand_in = SimpleNamespace(get_submodule=modules.__getitem__)
    return stand_in, [replace(entry, ref=ref) for entry, ref in zip(entries, rooted, strict=True)]


def _join_experts(fetch: _Fetch, name: str, shape: torch.Size) -> torch.Tensor:
    """Fetch an `[experts, rows, columns]` parameter from a checkpoint that has a module for each expert."""
    (experts, rows, columns), (path, _, parameter) = shape, name.rpartition(".")
    parts = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else (parameter,)
    size = torch.Size([rows // len(parts), columns])
    return Joined([[fetch(f"{path}.{expert}.{part}.weight", size) for part in parts] for expert in range(experts)])
