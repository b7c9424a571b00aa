"""The file beside an output that keeps its finished rows, in the order in which they finished.

Its first line names the job. Each entry is a line with a checksum, the row's index, the digest of its input, its size
and its status, and then the row as the output will hold it. Entries are only appended, so a kill at any byte can damage
only the last, which is dropped.
"""

import errno
import fcntl
import json
import os
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

FAILED = "failed"
_MAGIC = b"fused-inference partial output 1 "
_MAX_LINE_BYTES = 1 << 22


class Entry(NamedTuple):
    row: int
    source: int
    """The digest of the input row."""
    status: str
    """A few words, by which the rows are counted."""
    data: bytes


class Journal:
    def __init__(self, file: BinaryIO, rows: int) -> None:
        """Read the entries that follow the file's position, and cut off a damaged end."""
        self._file, self._end = file, file.tell()
        self._offsets, self._sources = array("Q", [0]) * rows, array("Q", [0]) * rows
        while entry := self._read():
            self._note(entry)
        file.truncate(self._end)

    def source(self, row: int) -> int:
        """Return the digest of the input from which the row was computed, or 0 if it is missing or has failed."""
        return self._sources[row]

    def add(self, entry: Entry) -> None:
        body = f"{entry.row} {entry.source} {len(entry.data)} {entry.status}\n".encode() + entry.data
        self._file.seek(self._end)
        self._file.write(_checksum(body) + b" " + body)
        self._file.flush()
        self._note(entry)

    def in_order(self) -> Iterator[Entry]:
        """Yield the latest entry of every row."""
        for row, offset in enumerate(self._offsets):
            self._file.seek(offset)
            if not (entry := self._read()) or entry.row != row:
                raise OSError("Another program has changed the partial output: run the command again")
            yield entry

    def _note(self, entry: Entry) -> None:
        if entry.row < len(self._offsets):  # Otherwise the input has become shorter.
            self._offsets[entry.row], self._sources[entry.row] = self._end, entry.source * (entry.status != FAILED)
        self._end = self._file.tell()

    def _read(self) -> Entry | None:
        checksum, _, head = self._file.readline(200).partition(b" ")
        try:
            row, source, size, status = head.decode().rstrip("\n").split(" ", 3)
            data = self._file.read(min(int(size), os.fstat(self._file.fileno()).st_size))
        except ValueError:
            return None
        return Entry(int(row), int(source), status, data) if _checksum(head + data) == checksum else None


@contextmanager
def opened(path: Path, job: Mapping[str, Any], rows: int) -> Iterator[Journal]:
    """Lock and open the journal of this job, which is a JSON object. Refuse any other file."""
    header = _MAGIC + json.dumps(job).encode() + b"\n"
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
        _lock(file, path)
        found = file.readline(max(_MAX_LINE_BYTES, len(header)))
        if found != header:
            if not (found.startswith(_MAGIC) or _MAGIC.startswith(found)):
                raise ValueError(f"{path} is in the way: that name is needed for the rows that are finished")
            if file.read(1):
                raise ValueError(
                    f"{path} was begun with a different {_differences(found, header)}. Repeat that command to finish "
                    "it, or delete the file to start again"
                )
            file.truncate(file.seek(0))
            file.write(header)
            file.flush()
        journal = Journal(file, rows)
        try:
            yield journal
        except BaseException:
            if os.fstat(file.fileno()).st_size == len(header):
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"Another process is writing {path}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):  # Some cluster file systems have no locks.
            raise


def _differences(*headers: bytes) -> str:
    try:
        old, new = (json.loads(header.removeprefix(_MAGIC)) for header in headers)
    except ValueError:
        return "command"
    return " and ".join(name for name in old | new if old.get(name) != new.get(name)) or "command"


def _checksum(data: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(data).encode()
