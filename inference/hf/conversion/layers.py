"""Finds the matrices of a model of an unknown family. Nothing is assumed about its arithmetic: a matrix that turns out
to be used in some other way is unpacked again, and gives the stock result."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...runtime.target import Target
from ...spec import Ref
from ...weights.entries import Entry
from ...weights.joined import is_plain
from ...weights.layout import PANEL
from ...weights.precision import BY_DTYPE, Precision
from .. import traits
from .source import ROOT

_ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")  # Rounding could change which of two near-equal experts wins.
_EXPERTS = re.compile("Expert|MoE|Moe")
_MIN_TABLE_ELEMENTS = 1 << 22


def computes_in_fp32(precision: Precision, target: Target) -> bool:
    """Tell whether a 16-bit model's torch modules run in fp32 in the linear tier. They do not if nothing is packed."""
    packs = precision.weights.quantized or target.backend_of("linear") == "cpu"
    return packs and target.device.type == "cpu" and precision.dtype != torch.float32


def packed_entries(model: Any, precision: Precision, target: Target) -> dict[nn.Parameter, Entry]:
    """Return the entries that the linear tier packs. A widened model's large tables are packed to stay in 16 bits."""
    tables = table_entries(model, _MIN_TABLE_ELEMENTS) if precision.widened else {}
    unquantized = {weight: replace(table, format=BY_DTYPE[precision.dtype]) for weight, table in tables.items()}
    return unquantized | linear_entries(model, min_elements_to_pack(model, precision, target))


def min_elements_to_pack(model: Any, precision: Precision, target: Target) -> float:
    """Return how many elements a matrix needs for our kernel's gain to outweigh the Python overhead around it."""
    if precision.weights.quantized:
        return 0
    if target.backend_of("linear") != "cpu":
        return math.inf  # Outside a plan, we would only call the product that torch does.
    if not precision.weights.exact:
        return 0
    # For one row, torch's fp32 product is as fast as the memory.
    return 1 << 19 if traits.can_generate(model) else 1 << 16


def linear_entries(model: Any, min_elements: float) -> dict[nn.Parameter, Entry]:
    """Return the entries of the linear layers and experts that have at least `min_elements` elements."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    tables = {module.weight for module in embeddings}
    changing = {module.weight for module in embeddings if module.max_norm is not None}
    head = getattr(traits.lm_head(model), "weight", None)
    entries: dict[nn.Parameter, Entry] = {}
    for path, module in _outside_adapters(model, ""):
        for name, weight in module.named_parameters(recurse=False):
            transposed = (
                None if _is_router(path, weight) or weight in changing else _is_transposed(module, name, weight)
            )
            if transposed is not None and is_plain(weight) and _is_large(weight, min_elements):
                mean_centered = weight in tables or weight is head
                entries.setdefault(weight, entry(f"{path}.{name}".lstrip("."), transposed, mean_centered))
    return entries


def table_entries(model: Any, min_elements: float) -> dict[nn.Parameter, Entry]:
    """Return the entries of the embedding tables that have at least `min_elements` and that lookups do not change."""
    entries: dict[nn.Parameter, Entry] = {}
    for path, module in _outside_adapters(model, ""):
        weight = module._parameters.get("weight") if isinstance(module, nn.Embedding) else None
        if weight is not None and module.max_norm is None and is_plain(weight) and _is_large(weight, min_elements):
            entries.setdefault(weight, entry(f"{path}.weight".lstrip("."), False, False))
    return entries


def own_parameters(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters of the module at `path` with their names, except for those of adapters."""
    for inner_path, inner in _outside_adapters(module, path):
        yield from inner.named_parameters(inner_path, recurse=False)


def entry(name: str, transposed: bool, mean_centered: bool) -> Entry:
    """Return the entry for the parameter with this name."""
    path, _, parameter = name.rpartition(".")
    ref = Ref((ROOT + path,), transposed, parameter=parameter, bias=False)
    return Entry(name, "linear layer", "linear", ref, (None, None), mean_centered=mean_centered)


def _is_router(path: str, weight: nn.Parameter) -> bool:
    """Tell a router from the `gate` of a gated MLP, which has more outputs than inputs."""
    widens = path.rpartition(".")[2] == "gate" and weight.dim() == 2 and weight.shape[0] > weight.shape[1]
    return bool(_ROUTER.search(path)) and not widens


def _is_large(weight: nn.Parameter, min_elements: float) -> bool:
    """Tell whether a matrix is large enough to pack. One with less than a panel of rows or columns, such as a
    classifier, would gain nothing."""
    return min(weight.shape[-2:]) >= PANEL and weight.shape[-2:].numel() >= min_elements


def _is_transposed(module: nn.Module, name: str, weight: nn.Parameter) -> bool | None:
    """Tell whether the weight's last axes are `[inputs, outputs]`. Return None if it is not a layer's matrix."""
    if isinstance(module, nn.Linear | Conv1D):
        return isinstance(module, Conv1D) if name == "weight" and weight.dim() == 2 else None
    if isinstance(module, nn.MultiheadAttention):
        return False if name.endswith("proj_weight") else None
    if weight.dim() != 3 or not _EXPERTS.search(type(module).__name__):
        return None
    calls = getattr(getattr(module.forward, "__code__", None), "co_names", ())
    return bool(getattr(module, "is_transposed", "bmm" in calls))


def _outside_adapters(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules, with their paths, except for the layers that PEFT adds, which it loads, switches and trains.

    The layer that an adapter wraps is included, unless the adapter is on a bare parameter, as on experts. Such an
    adapter makes a new matrix from the parameter at every call."""
    yield path, module
    is_adapter = type(module).__module__.startswith("peft.")
    if is_adapter and "parameter_name" in vars(module):
        return
    for name, child in module.named_children():
        if name in ("base_layer", "model") or not is_adapter:
            yield from _outside_adapters(child, f"{path}.{name}".lstrip("."))
