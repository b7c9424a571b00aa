"""Reads a packed folder's config.json, and refuses edits that would change what the packed model computes."""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import transformers

from .manifest import CONFIG

_EDITABLE = {
    *("id2label", "label2id", "problem_type", "finetuning_task", "task_specific_params"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("architectures", "transformers_version", "_name_or_path"),
}
"""Settings that change no arithmetic."""
_FIXED_ROPE_TYPES = {"default", "linear", "llama3"}
"""The kinds of RoPE whose frequencies do not depend on `max_position_embeddings`."""
_SHARED_MODULES = ("cache_utils", "masking_utils", "modeling_layers", "modeling_rope_utils", "modeling_utils")
"""The modules of transformers that read settings on behalf of any model."""
_UNSET = object()


def checked_config(fields: Any, packed_text: str | None) -> Any:
    """Build the config from the fields of config.json. `packed_text` is the manifest's copy of that file, if any.

    The installed transformers builds a config from each, so its new defaults and renamed keys make no difference."""
    if packed_text is None:
        return _build(fields)
    if fields == (packed_fields := json.loads(packed_text)):
        return _build(packed_fields)
    config = _build(fields)
    if edit := next(_edits(_build(packed_fields), config), None):
        raise ValueError(f"{CONFIG} was edited after packing: {edit}. Undo that, or edit and pack the original.")
    return config


def _build(fields: Any) -> Any:
    model_type = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{CONFIG} has the model_type {model_type!r}, which this release of transformers lacks")
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class.from_dict(config_class._decode_special_floats(fields))


def _edits(packed: Any, found: Any, prefix: str = "") -> Iterator[str]:
    """Describe each setting that differs between two configs and may affect the results."""
    before, after = _settings(packed), _settings(found)
    for name in sorted((before.keys() | after.keys()) - _EDITABLE, key=lambda name: (name != "model_type", name)):
        old, new = before.get(name, _UNSET), after.get(name, _UNSET)
        if old == new or repr(old) == repr(new):  # NaN is unequal to itself.
            continue
        inner = vars(packed).get(name), vars(found).get(name)
        if all(isinstance(config, transformers.PreTrainedConfig) for config in inner):
            yield from _edits(*inner, prefix=f"{prefix}{name}.")
        elif name == "max_position_embeddings" and _positions_are_only_a_limit(before):
            continue
        elif old is not _UNSET or _is_read_by_model(packed, name):
            yield f"{prefix}{name} was {_show(old)}, and is now {_show(new)}"


def _settings(config: Any) -> dict[str, Any]:
    return config.to_dict() | {"attn_implementation": config._attn_implementation}


def _show(value: Any) -> str:
    return "not set" if value is _UNSET else repr(value)


def _positions_are_only_a_limit(settings: dict[str, Any]) -> bool:
    rope = settings.get("rope_parameters") or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return all(parameters.get("rope_type") in _FIXED_ROPE_TYPES for parameters in by_layer_type or [rope])


def _is_read_by_model(config: Any, name: str) -> bool:
    """Tell an undeclared setting that models read, such as `is_causal`, from a field that the user added as a note."""
    modules = [sys.modules[type(config).__module__], *(import_module(f"transformers.{m}") for m in _SHARED_MODULES)]
    with suppress(ImportError):
        modules.append(import_module(type(config).__module__.replace(".configuration_", ".modeling_")))
    access = re.compile(rf"""config(\.|,\s*["']){re.escape(name)}\b""")
    return any(access.search(inspect.getsource(module)) for module in modules)
