"""Tables, JSON and progress bars. Only the first rank prints, and no text is ever read as markup."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from . import env

_REDRAW_SECONDS = 0.1
Item = TypeVar("Item")
Columns = Mapping[str, tuple[str, str]]
"""Maps each key of a row to its heading and its format spec. A text column has an empty spec."""


def is_first_rank() -> bool:
    return not env.integer("RANK")


def _console(stderr: bool = False) -> Console:
    # A file has no width limit, and a truncated number would be a wrong one.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False, quiet=not is_first_rank())


def say(text: str = "") -> None:
    if is_first_rank():
        print(text, flush=True)


def filled(columns: Columns, rows: Sequence[Mapping[str, Any]]) -> Columns:
    """Return the columns in which at least one row has a value."""
    return {key: column for key, column in columns.items() if any(row.get(key) is not None for row in rows)}


def cells(columns: Columns, row: Mapping[str, Any]) -> list[str]:
    return ["" if row.get(key) is None else format(row[key], spec) for key, (_, spec) in columns.items()]


def table(columns: Columns, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = filled(columns, rows)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, spec in columns.values():
        grid.add_column(heading, justify="right" if spec else "left", overflow="fold")
    for row in rows:
        grid.add_row(*cells(columns, row))
    _console().print(grid)


def markdown(columns: Columns, rows: Sequence[Mapping[str, Any]]) -> str:
    columns = filled(columns, rows)
    lines = [[heading for heading, _ in columns.values()], ["--:" if spec else "---" for _, spec in columns.values()]]
    return "\n".join(f"| {' | '.join(line)} |" for line in [*lines, *(cells(columns, row) for row in rows)])


def print_json(document: Any) -> None:
    say(json.dumps(_finite(document), indent=2))


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on a terminal, and yield the function that advances it. That function also redraws the bar,
    because a background thread would disturb timings."""
    console = _console(stderr=True)
    if console.quiet or not console.is_terminal:
        yield lambda amount: None
        return
    with Progress(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task, drawn = bar.add_task(label, total=total), time.monotonic()

        def advance(amount: float) -> None:
            nonlocal drawn
            bar.advance(task, amount)
            if time.monotonic() - drawn > _REDRAW_SECONDS:
                bar.refresh()
                drawn = time.monotonic()

        yield advance


def progress(items: Sequence[Item], label: str) -> Iterator[Item]:
    with progress_bar(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
