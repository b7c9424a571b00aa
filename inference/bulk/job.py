"""Runs a task on every row of an input, and writes the results in the input's order. A killed run can be resumed."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash

from .. import terminal
from ..records import MissingColumn, Record
from . import journal
from .formats import ERROR, Fields, Writer, writer_for
from .journal import FAILED, Entry, Journal

MAX_COLUMNS = 16_384  # As many as Excel has.
DONE = "done"


class Result(NamedTuple):
    fields: Fields
    status: str = DONE
    """A few words, by which the rows are counted."""


Texts = Iterator[tuple[int, str]]
"""The texts that are still to be done, each with the index of its row."""
Finish = Callable[[int, Result | Exception], None]
"""Takes a row's index, and its result or what is wrong with it."""
ShowProgress = Callable[[float], None]
"""Takes the share of the current row that is done, for a task whose rows take long."""


class Task(Protocol):
    columns: list[str]
    """The names of its results."""

    def run(self, texts: Texts, finish: Finish, show_progress: ShowProgress) -> None:
        """Call `finish` for each text, in any order. Read only a little ahead."""


@dataclass(frozen=True)
class Input:
    name: str
    records: Iterable[Record]
    """They are read twice."""
    is_csv: bool = False
    unit: str = "line"
    """What the numbers of its records count."""
    state_of: Callable[[str], object] = lambda text: None
    """Given a row's text, returns whatever else its result depends on, such as the size of a file that it names."""

    def digest(self, record: Record) -> int:
        """Return a number above 0 that changes with the row."""
        return (
            xxhash.xxh3_64_intdigest(json.dumps([record.fields, record.error, self.state_of(record.text)]).encode()) | 1
        )


class Job:
    def __init__(self, source: Input, output: Path) -> None:
        """Read the whole input once, so that a bad file is refused before a model is loaded."""
        self._source, self._output = source, output
        self.partial = Path(f"{output}.partial")
        if not output.parent.is_dir():
            raise ValueError(f"The output's folder {output.parent} does not exist")
        if os.path.lexists(output) and not self.partial.exists():  # With both, a run was killed at its very end.
            raise self._exists()
        self.rows, self._columns = self._survey()

    def run(self, task: Task, settings: Mapping[str, Any], report: Callable[[str], None]) -> Counter[str]:
        """Write the output, and return the number of rows of each status. `settings` holds all that the results depend
        on apart from the rows, by name. `report` is told of every bad row."""
        writer = writer_for(self._output, self._columns, task.columns, self._source.is_csv)
        for column, name in writer.names.items():
            if name != column:
                report(f"The input has a column {column!r}, so the new one is named {name!r}")
        job = {**settings, "set of columns": [writer.header.decode(), writer.names]}
        with journal.opened(self.partial, job, self.rows) as finished:
            with terminal.progress_bar(self._output.name, self.rows) as advance:
                self._compute(task, writer, finished, report, advance)
            return self._publish(writer, finished)

    def _survey(self) -> tuple[int, list[str]]:
        """Return the number of rows, and the names of all columns."""
        rows, has_text, first_error = 0, False, None
        columns: dict[str, None] = {}
        for record in self._source.records:
            rows, has_text = rows + 1, has_text or bool(record.text)
            first_error = first_error or (record.error and f"Line {record.line}: {record.error}")
            columns |= dict.fromkeys(record.fields)
            if len(columns) > MAX_COLUMNS:
                raise ValueError(f"{self._source.name} has more than {MAX_COLUMNS:,} columns")
        if first_error and not has_text:
            raise MissingColumn(f"No row of {self._source.name} can be used. {first_error}")
        if not has_text:
            raise ValueError(f"{self._source.name} is empty, or every text in it is blank")
        return rows, list(columns)

    def _compute(
        self,
        task: Task,
        writer: Writer,
        finished: Journal,
        report: Callable[[str], None],
        advance: Callable[[float], None],
    ) -> None:
        running: dict[int, tuple[Record, int]] = {}
        shown = 0.0

        def show_progress(share: float) -> None:
            nonlocal shown
            advance(share - shown)
            shown = share

        def finish(row: int, result: Result | Exception) -> None:
            nonlocal shown
            record, digest = running.pop(row)
            if isinstance(result, Exception):
                report(f"{self._source.name}, {self._source.unit} {record.line}: {result}")
                result = Result({ERROR: str(result)}, FAILED)
            finished.add(Entry(row, digest, result.status, writer.row(record.fields, result.fields)))
            show_progress(1)
            shown = 0.0

        def unfinished() -> Texts:
            kept = changed = 0
            for row, record in self._numbered():
                if (digest := self._source.digest(record)) == finished.source(row):
                    kept += 1
                    advance(1)
                    continue
                changed += bool(finished.source(row))
                running[row] = record, digest
                if record.error or not record.text:
                    finish(row, ValueError(record.error or "its text is blank"))
                else:
                    yield row, record.text
            if kept or changed:
                report(f"Rows kept from an earlier run: {kept:,}. Computed again since they changed: {changed:,}")

        task.run(unfinished(), finish, show_progress)

    def _numbered(self) -> Iterator[tuple[int, Record]]:
        rows, columns = 0, set(self._columns)
        for rows, record in enumerate(self._source.records, 1):
            if rows > self.rows or not record.fields.keys() <= columns:
                break
            yield rows - 1, record
        else:
            if rows == self.rows:
                return
        raise ValueError(f"{self._source.name} changed while it was being read: run the command again")

    def _publish(self, writer: Writer, finished: Journal) -> Counter[str]:
        """Write the output under another name and rename it, so that it is never found incomplete."""
        statuses: Counter[str] = Counter()

        def rows() -> Iterator[bytes]:
            for entry in finished.in_order():
                statuses[entry.status] += 1
                yield entry.data

        staging = self._output.with_name(f".{self._output.name}.fused-inference")
        shutil.rmtree(staging, ignore_errors=True)  # A killed run may have left it.
        staging.mkdir()
        try:
            writer.save(rows(), staged := staging / "output")
            if not os.path.lexists(self._output):
                staged.rename(self._output)
            elif not writer.are_equal(staged, self._output):
                raise self._exists()
        finally:
            shutil.rmtree(staging)
        return statuses

    def _exists(self) -> ValueError:
        return ValueError(f"{self._output} exists, and is never overwritten: move it, or choose another output")


def windows(texts: Texts, rows: int, characters: int) -> Iterator[list[tuple[int, str]]]:
    """Yield lists of the texts. Each ends once it has this many rows or characters."""
    window, size = [], 0
    for numbered in texts:
        window.append(numbered)
        size += len(numbered[1])
        if len(window) >= rows or size >= characters:
            yield window
            window, size = [], 0
    if window:
        yield window
