"""Handles the differences between releases of transformers, by feature detection and never by version number."""

import ast
import dataclasses
import inspect
import pkgutil
import textwrap
from collections import OrderedDict
from functools import cache
from typing import Any

import torch
from transformers import cache_utils, generation, masking_utils, modeling_outputs
from transformers.utils import output_capturing

CACHE_NAMES = ("cache", "past_key_values")
DUMMY_LAYER = getattr(cache_utils, "DummyLayer", None)
"""The class that newer releases put in a cache for a layer that keeps no state."""


def has_cache(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in CACHE_NAMES)


def config_fields(config: Any) -> dict[str, Any]:
    """Return `vars(config)`. Every ordinary lookup on a config runs two Python methods, and a forward makes several."""
    return object.__getattribute__(config, "__dict__")


def config_option(config: Any, name: str) -> Any:
    """Return `getattr(config, name, None)` for an option of the forward, such as `return_dict`."""
    fields, key = config_fields(config), "_output_attentions" if name == "output_attentions" else name
    return fields[key] if key in fields else getattr(config, name, None)


def pop_cache(arguments: dict[str, Any]) -> Any:
    found = [value for name in CACHE_NAMES if (value := arguments.pop(name, None)) is not None]
    return found[0] if found else None


@cache
def _output_class(name: str) -> tuple[Any, str | None, dict[str, None]]:
    module = generation if name.startswith("Generate") else modeling_outputs
    output_class = pkgutil.resolve_name(f"transformers.{name}") if ":" in name else getattr(module, name)
    empty_fields = dict.fromkeys(field.name for field in dataclasses.fields(output_class))
    output_class(torch.empty(0, device="cpu"))  # The first instance registers its class with torch.
    return output_class, next((key for key in CACHE_NAMES if key in empty_fields), None), empty_fields


def model_output(name: str, kv_cache: Any, **fields: Any) -> Any:
    """Build the transformers output class `name` without its constructor, which takes a tenth as long as a short query
    to a small model."""
    output_class, cache_field, empty_fields = _output_class(name)
    output = output_class.__new__(output_class)
    vars(output).update(empty_fields | fields | ({cache_field: kv_cache} if cache_field else {}))
    for key, value in vars(output).items():
        if value is not None:
            OrderedDict.__setitem__(output, key, value)
    return output


@cache
def encoders_split_packed_sequences() -> bool:
    return "position_ids" in inspect.signature(masking_utils.create_bidirectional_mask).parameters


@cache
def decoder_splits_packed_sequences(forward: Any) -> bool:
    """Return False if this stock forward builds its mask without the positions, as OPT's does before 5.27.1."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    masks = (call for call in calls if ast.unparse(call.func) == "create_causal_mask")
    # A keyword with no name is `**arguments`.
    return all(any(keyword.arg in ("position_ids", None) for keyword in call.keywords) for call in masks)


@cache
def sorts_sampled_beams() -> bool:
    """Tell whether beam sampling sorts its candidates. Older releases leave them in the order in which they were drawn,
    and the order decides which of them may finish."""
    method = getattr(generation.GenerationMixin, "_get_top_k_continuations", None)
    return method is None or "sort" in method.__code__.co_names


def mask_length(mask: Any, generation_config: Any) -> int | None:
    """Return the length of the attention mask in `generate`. Newer releases drop a mask of ones and note its length."""
    return getattr(generation_config, "_mask_length", None) if mask is None else int(mask.shape[1])


def select_states(states: tuple[Any, ...], wanted: Any) -> tuple[Any, ...]:
    """Select the hidden states that `output_hidden_states` lists by index. The indices count all the states in newer
    releases, and only the layers' outputs in older ones."""
    if hasattr(output_capturing, "resolve_hidden_states_indices"):
        chosen = output_capturing.selected_hidden_states(wanted)
        if chosen is not None:
            return tuple(x if i in chosen or i - len(states) in chosen else None for i, x in enumerate(states))
    elif isinstance(wanted, list | tuple | set):
        return tuple(x if i in wanted else None for i, x in enumerate(states[1:]))
    return states
