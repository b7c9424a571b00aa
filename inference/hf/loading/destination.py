"""Decides what a save may replace in its destination: only the files that an earlier save wrote there."""

import filecmp
import hashlib
import itertools
import os
import shutil
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from . import atomic
from .manifest import CONFIG, FORMAT, GENERATION_CONFIG, MANIFEST, TENSORS, Manifest

MODEL_FILES = (MANIFEST, TENSORS, CONFIG, GENERATION_CONFIG)
"""The files that every save writes itself, unlike those of its `save_more` callback."""
_CHECKPOINT_FILES = ("model*.safetensors", "model*.safetensors.index.json", "pytorch_model*.bin")


def check_destination(folder: Path) -> None:
    """Refuse a destination that is unsuitable whatever the model, before any time is spent on converting one."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file: a packed model is a folder")
    if found := [path.name for pattern in _CHECKPOINT_FILES for path in folder.glob(pattern)]:
        raise FileExistsError(f"{folder} holds an ordinary checkpoint ({found[0]}): pack into a folder of its own")
    # The files are listed first, because a concurrent save may create the folder between the two checks.
    existing = [folder / name for name in MODEL_FILES if os.path.lexists(folder / name)]
    if existing and not _is_packed_folder(folder):
        raise _overwrite_error(existing[0])


def file_hashes(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Hash the named files, so that a later save can tell whether they were edited."""
    return {name: _file_hash(folder / name) for name in names}


class Destination:
    """The folder that is being saved into. Create it while holding the folder's lock."""

    def __init__(self, folder: Path) -> None:
        check_destination(folder)
        self._folder = folder
        self._replaceable = set(MODEL_FILES) if _is_packed_folder(folder) else set()
        self.manifest: Manifest | None = None
        """The manifest of the previous save, unless there was none or it is damaged."""
        with suppress(OSError, ValueError):
            self.manifest = Manifest.read(folder / MANIFEST)
        if self.manifest is not None:
            self._replaceable |= set(self.manifest.other_files)
            if not self.manifest.generation_config:
                self._replaceable.remove(GENERATION_CONFIG)

    def claim(self, stage: Path, names: Iterable[str]) -> list[str]:
        """Return the staged files that may be moved into the folder. Raise if one would replace a file of the user's.

        A staged file that the user already has, with the same contents, is dropped so that it stays the user's."""
        claimed = []
        for name in names:
            path = self._folder / name
            for parent in (self._folder / parent for parent in Path(name).parents[:-1]):
                if parent.is_symlink() or parent.is_file():
                    raise _overwrite_error(parent)
            if not os.path.lexists(path) or (name in self._replaceable and not path.is_dir()):
                claimed.append(name)
            elif _same_contents(path, stage / name):
                (stage / name).unlink()
            else:
                raise _overwrite_error(path)
        return claimed

    def retire(self, stage: atomic.Stage, kept: Iterable[str]) -> None:
        """Have the commit delete the previous save's files, except those in `kept`, and back up any that were
        edited."""
        hashes = self.manifest.file_hashes if self.manifest else {}
        root = self._folder.resolve()
        for name in sorted(self._replaceable - {MANIFEST, TENSORS, *kept}):
            old, new = root / name, stage.path / name
            if not old.is_file() or not old.parent.resolve().is_relative_to(root):
                continue
            if not new.exists():
                stage.obsolete.append(name)
            if _file_hash(old) != hashes.get(name) and not _same_contents(old, new):
                self._back_up(name, stage.path)

    def _back_up(self, name: str, stage: Path) -> None:
        candidates = (f"{name}.bak{number or ''}" for number in itertools.count())
        backup = next(free for free in candidates if not os.path.lexists(self._folder / free))
        (stage / backup).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(self._folder / name, stage / backup)
        warnings.warn(f"{self._folder / name} may have been edited after packing: it is kept as {backup}", stacklevel=2)


def _is_packed_folder(folder: Path) -> bool:
    """Tell whether the folder has our manifest. The manifest is not parsed, so that a damaged folder or one of a later
    version can be packed again."""
    manifest = atomic.current(folder, MANIFEST)
    try:
        text = manifest.read_bytes()
    except FileNotFoundError:  # A concurrent save may have just moved it up.
        return manifest != folder / MANIFEST and _is_packed_folder(folder)
    return f'"format":"{FORMAT}"'.encode() in b"".join(text.split())


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _same_contents(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _overwrite_error(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} is not part of a packed model that fused-inference wrote, and saving would overwrite it: "
        "move it away, or pack into another folder"
    )
