"""The results file: the conditions of a run and one record per cell, saved after every cell."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .catalog import ACCURACY, ENGINES, WORKLOADS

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

    def is_wanted(self, cell: Cell, rounds: int) -> bool:
        """Whether it has yet to be measured that often. Errors do not vary, and are measured once."""
        return not self.is_measured(cell) or (cell.task != ACCURACY and self.records[cell]["rounds"] < rounds)

    def add(self, cell: Cell, record: Record) -> None:
        """A cell that was timed before keeps its best figures."""
        if not self.is_measured(cell):
            self.records[cell] = record | {"rounds": 1}
        elif record["status"] == "ok":
            kept, best = self.records[cell], min if WORKLOADS[cell.task].unit == "ms" else max
            kept |= {name: best(kept[name], record[name]) for name in ("value", "limit") if name in record}
            kept["rounds"] += 1

    def rate(self, cell: Cell, figure: str = "value") -> float | None:
        """A timed cell's speed, or its `limit`, on a scale where more is faster."""
        if not self.is_measured(cell):
            return None
        value = self.records[cell][figure]
        return 1000 / value if WORKLOADS[cell.task].unit == "ms" else value

    def lead(self, model: str, weight_format: str, task: str) -> tuple[float, str] | None:
        """Our speed over the fastest other engine's in the same format, and that engine."""
        rates = {name: rate for name in ENGINES if (rate := self.rate(Cell(name, model, weight_format, task)))}
        ours = rates.pop("ours", None)
        if ours is None or not rates:
            return None
        fastest = max(rates, key=rates.__getitem__)
        return ours / rates[fastest], fastest
