"""Writes several files into a folder so that a reader finds all the old ones or all the new, whenever the writer dies.

A writer locks a work folder, writes into a staging folder inside it, and commits with one rename. If the destination
is new, the work folder lies beside it, and the staging folder becomes the destination. A destination that exists may
be a mount point or hold other files, so the work folder lies inside it. The committed files then move up one by one,
and until all have, readers look in the work folder first.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

WORK_FOLDER = ".fused-inference-save"
# The only names in the work folder that a writer creates or deletes.
_LOCK, _STAGED, _COMMITTED, _OBSOLETE = "writer.lock", "staged", "committed", "obsolete.json"


@dataclass
class Stage:
    """The changes that a writer makes to a folder."""

    path: Path
    """An empty folder to write the new files into."""
    obsolete: list[str] = field(default_factory=list)
    """The files to delete from the destination, as relative paths."""


def current(folder: Path, name: str) -> Path:
    """Return the path of the last committed file of this name."""
    committed = folder / WORK_FOLDER / _COMMITTED / name
    return committed if committed.is_file() else folder / name


def list_files(folder: Path) -> list[str]:
    """List the files under a folder, as relative paths."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """Wait for other writers, then yield a stage that is applied to `folder` if the block ends without an error."""
    folder = folder.resolve()
    with _exclusive(folder) as work:
        stage = Stage(work / _STAGED)
        _apply_commit(work, folder)  # These two finish or discard the work of a writer that was killed.
        _discard_stage(work)
        try:
            stage.path.mkdir()
            yield stage
            (work / _OBSOLETE).write_text(json.dumps(stage.obsolete), encoding="utf-8")
            for path in (*stage.path.rglob("*"), stage.path, work / _OBSOLETE):
                _flush(path)
            stage.path.rename(work / _COMMITTED if work.parent == folder else folder)
            _apply_commit(work, folder)
        finally:
            _discard_stage(work)


@contextmanager
def _exclusive(folder: Path) -> Iterator[Path]:
    """Lock the destination's work folder and yield it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside = folder.parent / f".{folder.name}{WORK_FOLDER}"
    if not folder.is_dir() or beside.is_dir():
        with _locked(beside):
            if not folder.is_dir():  # Otherwise the previous writer has created it.
                yield beside
                return
            _discard_stage(beside)
    with _locked(folder / WORK_FOLDER):
        yield folder / WORK_FOLDER


@contextmanager
def _locked(work: Path) -> Iterator[None]:
    """Create a work folder and hold its lock. The folder is removed afterwards, unless something is left in it."""
    while (descriptor := _acquire(work / _LOCK)) is None:
        pass
    try:
        yield
    finally:
        (work / _LOCK).unlink(missing_ok=True)
        _flock(descriptor, fcntl.LOCK_UN)  # A forked child may hold a copy of the descriptor.
        os.close(descriptor)
        with suppress(OSError):
            work.rmdir()


def _acquire(lock: Path) -> int | None:
    """Wait for a lock file and return its descriptor, or None if the previous holder removed the file meanwhile.

    filelock is not used, because its releases differ in whether a lock file may be removed safely."""
    with suppress(FileExistsError):
        lock.parent.mkdir()
    if lock.parent.is_symlink() or lock.parent.is_file():
        raise FileExistsError(f"{lock.parent} is in the way: saving needs that name for its work folder")
    try:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        return None
    locked = False
    try:
        _flock(descriptor, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            locked = os.path.samestat(os.fstat(descriptor), lock.stat())
    finally:
        if not locked:
            os.close(descriptor)
    return descriptor if locked else None


def _flock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):  # Some cluster file systems have no locks.
            raise


def _apply_commit(work: Path, folder: Path) -> None:
    """Move the committed files into place. Renaming leaves the old files intact for processes that have mapped them."""
    if not (committed := work / _COMMITTED).is_dir():
        return
    if (work / _OBSOLETE).is_file():
        for name in json.loads((work / _OBSOLETE).read_bytes()):
            _remove(folder, name)
        (work / _OBSOLETE).unlink()
    for name in list_files(committed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (committed / name).replace(folder / name)
    shutil.rmtree(committed)


def _remove(folder: Path, name: str) -> None:
    """Delete a file inside `folder`, and the subfolders that this leaves empty."""
    if (folder / name).parent.resolve().is_relative_to(folder):
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()


def _discard_stage(work: Path) -> None:
    shutil.rmtree(work / _STAGED, ignore_errors=True)
    if not (work / _COMMITTED).is_dir():
        (work / _OBSOLETE).unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
