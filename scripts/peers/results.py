"""The results file: the conditions of a run and one record per cell, saved after every cell.

A cell is one combination of engine, model, weight format and task.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from .catalog import ACCURACY, ENGINES, FORMAT_CLASSES, FORMATS, WORKLOADS

Record = dict[str, Any]  # `status` is "ok", "failed", "timeout" or "not run"


class Cell(NamedTuple):
    engine: str
    model: str
    format: str
    task: str


@dataclass
class Results:
    conditions: dict[str, Any]
    records: dict[Cell, Record] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Results":
        data = json.loads(path.read_text(encoding="utf-8"))
        records = {Cell(*(record.pop(key) for key in Cell._fields)): record for record in data["cells"]}
        return cls(data["conditions"], records)

    def save(self, path: Path) -> None:
        cells = [cell._asdict() | record for cell, record in self.records.items()]
        staging = path.with_name(path.name + ".partial")
        staging.write_text(json.dumps({"conditions": self.conditions, "cells": cells}, indent=1) + "\n", "utf-8")
        staging.replace(path)

    def is_measured(self, cell: Cell) -> bool:
        return self.records.get(cell, {}).get("status") == "ok"

    def needs_measuring(self, cell: Cell, rounds: int) -> bool:
        """Return whether the cell has fewer than `rounds` measurements. Accuracy does not vary, so it needs one."""
        return not self.is_measured(cell) or (cell.task != ACCURACY and len(self.records[cell]["value"]) < rounds)

    def add(self, cell: Cell, record: Record) -> None:
        """Record one round's result. A timed cell keeps the `value` and the `limit` of every round."""
        figures = {name: [record[name]] for name in ("value", "limit") if name in record}
        if not self.is_measured(cell):
            self.records[cell] = record | figures
            return
        for name, new in figures.items():
            self.records[cell][name] += new

    def rate(self, cell: Cell, figure: str = "value") -> float | None:
        """Return a timed cell's median speed, or its `limit`, on a scale where more is faster."""
        if not self.is_measured(cell):
            return None
        value = median(self.records[cell][figure])
        return 1000 / value if WORKLOADS[cell.task].unit == "ms" else value

    def rates(self, model: str, kind: str, task: str) -> dict[Cell, float]:
        """Return the speed of every engine, in each of its formats of the class `kind`."""
        cells = (Cell(engine, model, name, task) for engine in ENGINES for name in FORMAT_CLASSES[kind])
        return {cell: rate for cell in cells if (rate := self.rate(cell))}

    def lead(self, ours: Cell) -> float | None:
        """Return our speed divided by the fastest other engine's in the same format class."""
        rates = self.rates(ours.model, FORMATS[ours.format], ours.task)
        others = [rate for cell, rate in rates.items() if cell.engine != "ours"]
        return rates[ours] / max(others) if others and ours in rates else None
