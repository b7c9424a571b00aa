"""Turns a row's input and results into the bytes of an output file."""

import csv
import filecmp
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import pydantic_core

from ..records import format_of

ERROR = "error"
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
Fields = dict[str, Any]


class Writer:
    """Writes JSON lines, and is the base of the other formats."""

    header = b""

    def __init__(self, input_columns: Sequence[str], result_columns: Sequence[str]) -> None:
        self.names: dict[str, str] = {}
        """The name of each result in the output. One that the input has already gets a prefix."""
        for column in (*result_columns, ERROR):
            self.names[column] = column
            while self.names[column] in input_columns:
                self.names[column] = f"new_{self.names[column]}"

    def row(self, fields: Fields, results: Fields) -> bytes:
        return _json(fields | {self.names[column]: value for column, value in results.items()}) + b"\n"

    def save(self, rows: Iterable[bytes], path: Path) -> None:
        """Create the output, from what `row` has returned."""
        _create(path, chain([self.header], rows))

    def are_equal(self, first: Path, second: Path) -> bool:
        return filecmp.cmp(first, second, shallow=False)


class CsvWriter(Writer):
    def __init__(
        self, input_columns: Sequence[str], result_columns: Sequence[str], delimiter: str, from_csv: bool
    ) -> None:
        """Cells that come `from_csv` are copied as they are, since they mean what they meant in the input."""
        super().__init__(input_columns, result_columns)
        self._input_columns, self._delimiter, self._from_csv = input_columns, delimiter, from_csv
        self.header = self._line([*map(self._input_cell, input_columns), *self.names.values()])

    def row(self, fields: Fields, results: Fields) -> bytes:
        inputs = [self._input_cell(fields.get(column)) for column in self._input_columns]
        return self._line(inputs + [_cell(results.get(column)) for column in self.names])

    def _input_cell(self, value: Any) -> str:
        return value or "" if self._from_csv else _cell(value)

    def _line(self, cells: list[str]) -> bytes:
        csv.writer(text := io.StringIO(), delimiter=self._delimiter).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")


class TextWriter(Writer):
    """Writes the first result alone, and an empty line for a row that has failed."""

    def row(self, fields: Fields, results: Fields) -> bytes:
        return (results.get(next(iter(self.names)), "").removesuffix("\n") + "\n").encode()


class FolderWriter(Writer):
    """Writes each row's "content" into a file of its own, whose name is the row's "name" or a numbered form of it."""

    def row(self, fields: Fields, results: Fields) -> bytes:
        return b"" if ERROR in results else os.fsencode(results["name"]) + b"/" + results["content"].encode()

    def save(self, rows: Iterable[bytes], path: Path) -> None:
        path.mkdir()
        numbers: dict[Path, Iterator[int]] = defaultdict(lambda: count(2))
        for name, _, content in (row.partition(b"/") for row in rows if row):
            file = wanted = path / os.fsdecode(name)
            while file.exists():
                file = wanted.with_stem(f"{wanted.stem}-{next(numbers[wanted])}")
            _create(file, [content])

    def are_equal(self, first: Path, second: Path) -> bool:
        names = os.listdir(first)
        return filecmp.cmpfiles(first, second, names, shallow=False)[0] == names


def writer_for(output: Path, input_columns: Sequence[str], result_columns: Sequence[str], from_csv: bool) -> Writer:
    if not output.suffix:
        return FolderWriter(input_columns=(), result_columns=result_columns)
    if format_of(output) == "csv":
        return CsvWriter(input_columns, result_columns, "\t" if output.suffix.lower() == ".tsv" else ",", from_csv)
    return Writer(input_columns, result_columns) if format_of(output) == "jsonl" else TextWriter((), result_columns)


def _create(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("xb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _cell(value: Any) -> str:
    """Return a value as a cell. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if not isinstance(value, str):
        return "" if value is None else _json(value).decode()
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def _json(value: Any) -> bytes:
    try:
        return pydantic_core.to_json(value)  # It writes floats several times faster than json does.
    except pydantic_core.PydanticSerializationError:  # It refuses lone surrogates and deep nesting.
        return json.dumps(value).encode()
