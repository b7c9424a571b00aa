"""Turns measured rows into Markdown, and writes that between the docs' `<!-- figures: NAME -->` marks."""

import math
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from inference import terminal

from .contenders import LIMIT, TRANSFORMERS
from .measure import Results, Row
from .records import Case, Workload
from .workspace import REPOSITORY

BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SOURCE = ("inference", "csrc")


def pages() -> list[Path]:
    return [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def block_names() -> list[str]:
    return [block[2] for page in pages() for block in BLOCK.finditer(page.read_text(encoding="utf-8"))]


def write(name: str, text: str) -> None:
    for page in pages():
        before = page.read_text(encoding="utf-8")
        after = BLOCK.sub(lambda block: f"{block[1]}{text}\n{block[3]}" if block[2] == name else block[0], before)
        page.write_text(after, encoding="utf-8")


def commit() -> str | None:
    """Return the last commit that changed the library's source, or None if the source has been edited since."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments, "--", *_SOURCE], cwd=REPOSITORY, text=True).strip()

    return None if git("status", "--porcelain") else git("log", "-1", "--format=%h")


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", text)) else platform.machine()
    if numbers := re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", text):
        name += f" family {numbers[1]} model {numbers[2]}"  # Cloud hosts use one name for several generations.
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def table(cases: Sequence[Case], results: Results) -> str:
    """Return a column for each contender. Beside a figure stands the first contender's speed over that one's."""
    rows = []
    for cells, _, row in _rows(cases, results):
        for label, figure in row["figures"].items():
            speedup = row.get("speedups", {}).get(label)
            if label == LIMIT.label:
                cells[label] = f"{speedup:.0%}"
            else:
                cells[label] = _number(figure) + (f" ({speedup:.2f}x)" if speedup else "")
        rows.append(cells)
    return _markdown(rows)


def summary(cases: Sequence[Case], results: Results) -> str:
    """Return our figure, and our speed over that of transformers and over that of the fastest other engine."""
    rows = []
    for cells, case, row in _rows(cases, results):
        peers = {label: speedup for label, speedup in row["speedups"].items() if label != LIMIT.label}
        cells["Ours"] = _number(row["figures"][case.contenders[0].label])
        if over_stock := peers.pop(TRANSFORMERS.label, None):
            cells["Over transformers"] = f"{over_stock:.1f}x"
        fastest = min(peers, key=peers.__getitem__)
        rows.append(cells | {"Over the fastest other engine": f"{peers[fastest]:.1f}x {fastest}"})
    return _markdown(rows)


def versions(cases: Sequence[Case], results: Results) -> str:
    return ", ".join(sorted({name for *_, row in _rows(cases, results) for name in row["versions"]}, key=str.lower))


def _rows(cases: Sequence[Case], results: Results) -> Iterator[tuple[dict[str, str], Case, Row]]:
    """Yield each measured row, with the cells that say what was measured."""
    for case in cases:
        for workload in case.workloads:
            if row := results.get(case, workload):
                yield {"Model": case.model.label, "Setting": case.setting, "Work": _title(workload)}, case, row


def _title(workload: Workload) -> str:
    return ", ".join(filter(None, [workload.label, workload.unit]))


def _number(value: float) -> str:
    """Return three significant digits, or five decimals for a cosine that is nearly 1."""
    if abs(value) < 1e-4:
        return f"{value:.0e}"
    return f"{value:,.{5 if 0.99 < value <= 1 else max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _markdown(rows: list[dict[str, str]]) -> str:
    headings = sorted({heading: None for row in rows for heading in row}, key=lambda heading: heading == LIMIT.label)
    columns = {heading: (heading, "" if index < 3 else "s") for index, heading in enumerate(headings)}
    return terminal.markdown(columns, [{key: cell for key, cell in row.items() if cell} for row in rows])
