"""Finds the GGUF file that a name stands for, and its other shards."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from .... import model_path
from ..location import Location
from ..manifest import CONFIG, MANIFEST

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# Publishers keep these beside the models: a vision tower, and the quantizer's importance matrix.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[./])imatrix[^/-]*$", re.IGNORECASE)


def choose(location: Location, gguf_file: str | None) -> tuple[Location, str] | None:
    """Return where the model's GGUF file lies and its name there, or None if the model is in another format."""
    if model_path.is_gguf(location.name):
        if gguf_file is not None:
            raise ValueError(f"{location.name} is itself a GGUF file: gguf_file goes with a folder or a repository")
        folder, file = os.path.split(location.name)
        return Location(folder or os.curdir), file
    if gguf_file is not None:
        return location, gguf_file
    choices = _models_among(_files(location))
    if len(choices) > 1:
        raise ValueError(
            f"{location.name} has {len(choices)} GGUF models. Choose one with gguf_file or --gguf-file: "
            + ", ".join(choices)
        )
    return (location, choices[0]) if choices else None


def fetch(location: Location, file: str) -> list[Path]:
    """Return the local paths of all the shards of `file`, downloading them if needed."""
    paths = []
    for name in _shard_names(file):
        if (path := location.find(name)) is None:
            choices = ", ".join(_models_among(_list(location)))
            hint = f". It has: {choices}" if choices and name == file else ""
            raise FileNotFoundError(f"Found no {name} in {location.name}{hint}")
        paths.append(path)
    return paths


def _shard_names(file: str) -> list[str]:
    if not (match := _SHARD.fullmatch(file)) or not int(match[3]):
        return [file]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def _models_among(files: Iterable[str]) -> list[str]:
    models = (file for file in files if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file))
    return sorted({_shard_names(file)[0] for file in models})


def _files(location: Location) -> list[str]:
    """List the files of a location, unless it holds an ordinary checkpoint or a packed model."""
    if location.find(MANIFEST):
        return []
    has_config = location.find(CONFIG) is not None
    # Listing a repository takes a request. Those that have a config beside GGUF files are named for the format.
    if location.folder is None and has_config and "gguf" not in location.name.lower():
        return []
    files = _list(location)
    return [] if has_config and any(map(model_path.is_weight_file, files)) else files


def _list(location: Location) -> list[str]:
    """List the files at the top and one folder down, where publishers keep split models. If the hub cannot be reached,
    list those that are cached."""
    folder, options = location.folder, location.options
    subfolder = options.get("subfolder") or ""
    if folder is None and not options.get("local_files_only"):
        with suppress(Exception):  # The hub's errors have no common base, and loading reports them.
            access = {"revision": options.get("revision"), "token": options.get("token")}
            files = map(Path, huggingface_hub.list_repo_files(location.name, **access))
            return [file.relative_to(subfolder).as_posix() for file in files if file.is_relative_to(subfolder)]
    if folder is None:
        try:
            cache = {name: options[name] for name in ("revision", "cache_dir") if name in options}
            folder = Path(huggingface_hub.snapshot_download(location.name, local_files_only=True, **cache), subfolder)
        except (OSError, ValueError):
            return []
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
