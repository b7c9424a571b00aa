"""Chooses the kernel library: a matching one from the wheel or the build cache, else a new build."""

import glob
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType

from ..env import Flags
from . import builder
from .builder import BuildError, Recipe

PREBUILT = Path(__file__).resolve().parent / "prebuilt"


@dataclass(frozen=True)
class Library:
    name: str
    path: Path
    module: ModuleType
    shortfall: str = ""
    """Why a slower library is used in place of the requested one, or ""."""

    def __str__(self) -> str:
        return f"{self.name}, from the {'wheel' if self.path.parent == PREBUILT else 'build cache'}"


def load(recipe: Recipe, flags: Flags, weaker: Iterable[Recipe] = ()) -> Library:
    """Load or build the library of `recipe`. If neither works, load the first of `weaker` that is already built."""
    found = find(recipe, flags, weaker)
    if found is None:
        path = builder.build(recipe, flags)
        return Library(recipe.name, path, builder.import_library(path))
    if found.shortfall:
        _print_once(f"fused-inference: using {found}. {found.shortfall}")
    return found


def find(recipe: Recipe, flags: Flags, weaker: Iterable[Recipe] = ()) -> Library | None:
    """Return what `load` would, or None where it would have to build."""
    faults: list[str] = []
    if found := _load_existing(recipe, flags, faults):
        return found
    fallback_reason = builder.fallback_reason(recipe, flags)
    if not fallback_reason:
        return None
    absent = f"There is no build of {recipe.name} for these sources and this Python in {flags.cache_dir.absolute()}."
    cause = " ".join([*(faults or [absent]), fallback_reason])
    for weaker_recipe in weaker:
        if found := _load_existing(weaker_recipe, flags, []):
            return replace(found, shortfall=f"{recipe.name} would be faster. {cause}")
    raise BuildError(cause)


def _load_existing(recipe: Recipe, flags: Flags, faults: list[str]) -> Library | None:
    """Return the recipe's first library that passes its checksum and loads. One from a newer system may not load."""
    for path in _candidates(recipe, flags):
        if not builder.has_valid_checksum(path):
            faults.append(f"{path} is damaged or unreadable.")
            continue
        try:
            return Library(recipe.name, path, builder.import_library(path))
        except BuildError as error:
            faults.append(error.cause)
    return None


def _candidates(recipe: Recipe, flags: Flags) -> list[Path]:
    """Return the recipe's library files, with this machine's compilers' first. A pinned recipe gets only those."""
    pattern = f"{builder.identity(recipe)}-*.so"
    folders = PREBUILT, flags.cache_dir.absolute()
    paths = [folder / name for folder in folders for name in sorted(glob.glob(pattern, root_dir=folder))]
    if len(paths) < 2 and not recipe.pinned:
        return paths
    try:
        ours = [path for path in paths if path.stem.endswith(builder.compilers_tag(recipe))]
    except BuildError:
        ours = []
    return ours if recipe.pinned else list(dict.fromkeys([*ours, *paths]))


@cache
def _print_once(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
