"""Finds and opens a checkpoint's safetensors files."""

import json
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_NAME

from .location import Location


def shard_names(location: Location, whole: str = SAFE_WEIGHTS_NAME) -> list[str]:
    """Return the name `whole` if there is such a file, else the names of its shards, or none if it has no index."""
    if location.find(whole):
        return [whole]
    if not (index := location.find(f"{whole}.index.json")):
        return []
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index.name} of {location.name} is not an index of shards: {error!r}") from error


def open_shard(location: Location, name: str) -> Any:
    """Download the file if needed, check its header against its size, and map it."""
    if (path := location.find(name)) is None:
        raise FileNotFoundError(f"{location.name} lacks its file {name}")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{name} of {location.name} is truncated or is not a safetensors file: {error}") from error
