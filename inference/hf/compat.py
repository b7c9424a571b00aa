"""What differs between releases of transformers, found by looking and never by version number."""

import ast
import dataclasses
import inspect
import textwrap
from functools import cache
from typing import Any

from transformers import generation, masking_utils, modeling_outputs
from transformers.utils import output_capturing

CACHE_NAMES = ("cache", "past_key_values")


def has_cache(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in CACHE_NAMES)


def pop_cache(arguments: dict[str, Any]) -> Any:
    found = [value for name in CACHE_NAMES if (value := arguments.pop(name, None)) is not None]
    return found[0] if found else None


@cache
def _output_class(name: str) -> tuple[type, str | None]:
    output = getattr(generation if name.startswith("Generate") else modeling_outputs, name)
    fields = {field.name for field in dataclasses.fields(output)}
    return output, next((key for key in CACHE_NAMES if key in fields), None)


def model_output(name: str, kv_cache: Any, **fields: Any) -> Any:
    output, cache_field = _output_class(name)
    return output(**fields, **({cache_field: kv_cache} if cache_field else {}))


@cache
def encoders_split_packed_sequences() -> bool:
    return "position_ids" in inspect.signature(masking_utils.create_bidirectional_mask).parameters


@cache
def decoder_splits_packed_sequences(forward: Any) -> bool:
    """False if this stock forward builds its mask without the positions, as OPT's does before 5.27.1."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    masks = (call for call in calls if ast.unparse(call.func) == "create_causal_mask")
    # A keyword with no name is `**arguments`.
    return all(any(each.arg in ("position_ids", None) for each in call.keywords) for call in masks)


def mask_length(mask: Any, generation_config: Any) -> int | None:
    """In `generate`. Newer releases drop a mask of ones and note its length."""
    return getattr(generation_config, "_mask_length", None) if mask is None else int(mask.shape[1])


def select_states(states: tuple[Any, ...], wanted: Any) -> tuple[Any, ...]:
    """`output_hidden_states` as indices: of all the states in newer releases, of the layers' outputs in older."""
    if hasattr(output_capturing, "resolve_hidden_states_indices"):
        chosen = output_capturing.selected_hidden_states(wanted)
        if chosen is not None:
            return tuple(x if i in chosen or i - len(states) in chosen else None for i, x in enumerate(states))
    elif isinstance(wanted, list | tuple | set):
        return tuple(x if i in wanted else None for i, x in enumerate(states[1:]))
    return states
