"""Writes several files into a folder so that a reader finds all the old ones or all the new, whenever the writer dies.

They are written in a staging folder, and one rename commits them. A new folder is that rename's destination. In one
that exists, which may be a mount point or hold other files, the destination is `.saved` inside it: the files then move
up one by one, and until all have, readers look there first.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

_SAVED = ".saved"


def current(folder: Path, name: str) -> Path:
    """Where the last committed file of this name is."""
    return folder / _SAVED / name if (folder / _SAVED / name).is_file() else folder / name


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files replace those in `folder` if the block ends without an error."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    stage = folder / ".saving" if folder.is_dir() else folder.with_name(f".{folder.name}.saving")
    lock = Path(f"{stage}.lock")
    with filelock.FileLock(lock):
        try:
            _move_up(folder)
            shutil.rmtree(stage, ignore_errors=True)  # A killed writer's.
            stage.mkdir()
            yield stage
            for path in (*stage.rglob("*"), stage):
                _flush(path)
            stage.rename(folder / _SAVED if folder.is_dir() else folder)
            _move_up(folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            lock.unlink(missing_ok=True)


def _move_up(folder: Path) -> None:
    """Renaming leaves the old files to the processes that have mapped them."""
    if (saved := folder / _SAVED).is_dir():
        for path in [each for each in saved.rglob("*") if each.is_file()]:
            destination = folder / path.relative_to(saved)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)
        shutil.rmtree(saved)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
