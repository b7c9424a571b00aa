"""What differs between releases of transformers, found by looking and never by version number."""

import dataclasses
import inspect
from functools import cache
from typing import Any

from transformers import masking_utils, modeling_outputs

CACHE_NAMES = ("cache", "past_key_values")


def pop_cache(arguments: dict[str, Any]) -> Any:
    found = [value for name in CACHE_NAMES if (value := arguments.pop(name, None)) is not None]
    return found[0] if found else None


@cache
def _output_class(name: str) -> tuple[type, str | None]:
    output = getattr(modeling_outputs, name)
    fields = {field.name for field in dataclasses.fields(output)}
    return output, next((key for key in CACHE_NAMES if key in fields), None)


def model_output(name: str, kv_cache: Any, **fields: Any) -> Any:
    output, cache_field = _output_class(name)
    return output(**fields, **({cache_field: kv_cache} if cache_field else {}))


@cache
def encoders_split_packed_sequences() -> bool:
    return "position_ids" in inspect.signature(masking_utils.create_bidirectional_mask).parameters
