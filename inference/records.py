"""Reads the rows of users' text, JSON-lines and CSV files, one at a time."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

MAX_ROW_CHARACTERS = 1 << 22
Format = Literal["text", "jsonl", "csv"]
_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_EXCEL_HINT = re.compile(r"sep=.\n")
_TOO_LONG = f"it has more than {MAX_ROW_CHARACTERS:,} characters"
Lines = Iterator[tuple[int, str | None]]
"""Each line with its number. One that is too long is None."""


class MissingColumn(ValueError):
    pass


class WrongEncoding(ValueError):
    pass


class Record(NamedTuple):
    line: int
    """The number of its first line."""
    fields: dict[str, Any]
    """All of its columns, as far as they could be read."""
    text: str = ""
    """The chosen column, without white space around it."""
    error: str | None = None


def format_of(path: Path) -> Format:
    return _FORMATS.get(path.suffix.lower(), "text")


def checked(text: str, name: str, fault: str) -> str:
    """Return `text`, or raise ValueError if it holds a lone surrogate, for which tokenizers give an obscure error.
    Python also represents the undecodable bytes of a command-line argument as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: character {error.start + 1} is {fault}") from None
    return text


@dataclass(frozen=True)
class Records:
    """The rows of a file that are not blank. A bad row has an `error`, and a bad file raises ValueError."""

    path: Path
    format: Format
    column: str = "text"
    """The column that holds the text. The lines of a text file are given this name."""
    encoding: str = "utf-8"

    def __iter__(self) -> Iterator[Record]:
        if self.format == "csv":
            yield from self._table()
            return
        for number, line in self._lines():
            if line is None:
                yield Record(number, {}, error=_TOO_LONG)
            elif text := line.strip():
                yield (
                    self._object(number, text) if self.format == "jsonl" else Record(number, {self.column: text}, text)
                )

    def _lines(self) -> Lines:
        is_utf8 = codecs.lookup(self.encoding).name == "utf-8"
        with self.path.open(encoding="utf-8-sig" if is_utf8 else self.encoding) as file:
            try:
                for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                    if "\0" in line:
                        raise UnicodeError("it holds NUL bytes")
                    fits = len(line) <= MAX_ROW_CHARACTERS or line.endswith("\n")
                    while not fits and line and not line.endswith("\n"):
                        line = file.readline(MAX_ROW_CHARACTERS)
                    yield number, line if fits else None
            except UnicodeError as error:
                cause = str(error)
                if isinstance(error, UnicodeDecodeError):  # Its position counts from the start of a buffer.
                    cause = f"see {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
                message = f"{self.path} is not {self.encoding.upper()} text ({cause}): save it as UTF-8"
                raise WrongEncoding(message) from None

    def _object(self, number: int, line: str) -> Record:
        expected = f'expected one JSON object a line, like {{"{self.column}": "..."}}'
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            return Record(number, {}, error=f"{expected}, but it is not valid JSON ({cause})")
        if not isinstance(fields, dict):
            return Record(number, {}, error=f"{expected}, but found another JSON value")
        if self.column not in fields:
            return Record(number, fields, error=f"{expected}, but found the keys {list(fields)[:8]}")
        if not isinstance(text := fields[self.column], str):
            return Record(number, fields, error=f'{expected}, but its "{self.column}" is not a string')
        try:
            return Record(number, fields, checked(text.strip(), f'"{self.column}"', "half of a surrogate pair"))
        except ValueError as error:
            return Record(number, fields, error=str(error))

    def _table(self) -> Iterator[Record]:
        delimiter, header, column = self._header()
        for row in _csv_rows(self._lines(), delimiter):
            if row.line <= header.line:
                continue
            if row.error and row.is_open:  # There is no telling where the next row begins.
                raise ValueError(f"{self.path}, line {row.line}: a quote is not closed where a cell ends ({row.error})")
            names, error = header.cells, row.error
            fields = dict(zip_longest(names, row.cells[: len(names)], fillvalue=""))
            if any(map(str.strip, row.cells[len(names) :])):
                error = f"it has more cells than the {len(names)} of the header: quote a text that has a {delimiter!r}"
            yield Record(row.line, fields, "" if error else fields[column].strip(), error)

    def _header(self) -> tuple[str, "_CsvRow", str]:
        """Return the delimiter under which the first row names the column, that row, and its spelling of the column."""
        found: list[str] = []
        for delimiter in (*_DELIMITERS, _NO_DELIMITER):  # In a file of one column, no character ends a cell.
            header = next(_csv_rows(self._lines(), delimiter), None)
            if header is None or header.error or (len(header.cells) == 1 and delimiter != _NO_DELIMITER):
                continue
            last = max(at for at, cell in enumerate(header.cells, 1) if cell.strip())
            names = [cell.strip() or f"column_{at}" for at, cell in enumerate(header.cells[:last], 1)]
            found = max(found, names, key=len)
            if matches := [name for name in names if name.casefold() == self.column.casefold()]:
                if repeated := [name for name, count in Counter(names).items() if count > 1]:
                    raise ValueError(f"{self.path}, line {header.line}: several columns are named {repeated[0]!r}")
                return delimiter, header._replace(cells=names), self.column if self.column in names else matches[0]
        shown = [name[:40] for name in found[:8]]
        raise MissingColumn(f"The first row of {self.path} must be a header with {self.column!r}, but it has {shown}")


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None
    is_open: bool = False
    """Whether a quoted cell had run past the first line when the error came."""


def _csv_rows(lines: Lines, delimiter: str) -> Iterator[_CsvRow]:
    """Yield the rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    for number, line in lines:
        if number == 1 and line and _EXCEL_HINT.fullmatch(line):
            continue
        sizes: list[int] = []
        try:
            row_lines = _within_limit(chain([line], (later for _, later in lines)), sizes)
            cells = next(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            yield _CsvRow(number, [], f"it is not valid CSV: {error}", is_open=len(sizes) > 1)
        else:
            if any(map(str.strip, cells)):
                yield _CsvRow(number, cells)


def _within_limit(lines: Iterator[str | None], totals: list[int]) -> Iterator[str]:
    """Yield the lines of one row, and note its size after each."""
    for line in lines:
        totals.append(sum(totals[-1:]) + len(line or ""))
        if line is None or totals[-1] > MAX_ROW_CHARACTERS + 1:
            raise csv.Error(_TOO_LONG)
        yield line
