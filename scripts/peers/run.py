"""The `run` command: choose the cells, order them, and record each result as it comes."""

import datetime
import platform
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from .catalog import ENGINES, MODELS, tasks_of
from .results import Cell, Results
from .supervisor import Supervisor
from .tables import figure
from .workspace import Workspace


@dataclass(frozen=True)
class Options:
    models: list[str]
    engines: list[str]
    formats: list[str]
    json: Path
    threads: int
    text: Path | None = None
    audio: list[Path] | None = None
    images: list[Path] | None = None
    minutes: float = 90
    patience: float = 1
    rounds: int = 3
    resume: bool = False


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    features = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile") if flag in text]
    if "AuthenticAMD" in text and (numbers := re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", text)):
        features.insert(0, f"family {numbers[1]} model {numbers[2]}")  # Hosts use one name for all generations.
    return (name[1] if name else platform.machine()) + (f" ({', '.join(features)})" if features else "")


def schedule(options: Options) -> list[list[Cell]]:
    """Return the cells of each worker, in the order that they run.

    Engines take turns on a model, so that the figures that are compared are close in time. torch's bf16 is
    left out where the processor has no instructions for it: it is then many times slower than its fp32.
    """

    def cells(engine: str, model: str) -> list[Cell]:
        emulated = engine in ("transformers", "compile") and "bf16" not in processor()
        formats = [name for name in options.formats if not (emulated and name == "bf16")]
        return [Cell(engine, model, name, task) for name in formats for task in tasks_of(MODELS[model], engine, name)]

    groups = (cells(engine, model) for model in options.models for engine in ENGINES if engine in options.engines)
    return [group for group in groups if group]


def open_results(options: Options) -> Results:
    conditions = {
        "processor": processor(),
        "threads": options.threads,
        "text": options.text.name if options.text else "the Python language reference",
        "media": ", ".join(path.name for path in (*(options.audio or ()), *(options.images or ()))) or None,
    }
    if not (options.resume and options.json.exists()):
        return Results(conditions | {"date": datetime.date.today().isoformat()})
    results = Results.load(options.json)
    for key, value in conditions.items():
        if results.conditions.get(key) != value:
            raise SystemExit(f"--resume: {options.json} has {key} {results.conditions.get(key)!r}, not {value!r}")
    return results


def run(workspace: Workspace, options: Options) -> Results:
    start = time.monotonic()
    if any(ENGINES[name].exported for name in options.engines) and not workspace.venv.exists():
        raise SystemExit(f"{workspace.root} has no peers: run `compare_peers.py setup` first, or pass its --dir")
    results = open_results(options)
    groups = schedule(options)
    cells = [cell for group in groups for cell in group if results.needs_measuring(cell, options.rounds)]
    if not cells:
        print("Nothing to measure")
        return results
    workspace.root.mkdir(parents=True, exist_ok=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    log = workspace.root / "run.log"
    log.write_bytes(b"")
    print(f"{len(cells)} cells in at most {options.minutes:g} minutes; the engines' own output goes to {log}")
    with tempfile.TemporaryDirectory() as scratch:
        command = [workspace.python(peers=False), "-m", "peers.reference", str(workspace.root), scratch]
        command += ["--threads", str(options.threads), "--models", *{cell.model for cell in cells}]
        command += ["--text", str(options.text)] if options.text else []
        command += [f"--{name}={path}" for name in ("audio", "images") for path in getattr(options, name) or ()]
        if subprocess.run(command, env=workspace.environ(peers=False), check=False).returncode:
            raise SystemExit("Could not compute the fp32 reference")
        results.records |= {cell: {"status": "not run"} for cell in cells if cell not in results.records}
        results.save(options.json)
        deadline = start + 60 * options.minutes
        supervisor = Supervisor(workspace, Path(scratch), log, options.threads, options.patience, deadline)
        failed = set()
        for rounds, group in product(range(1, options.rounds + 1), groups):
            wanted = [cell for cell in group if results.needs_measuring(cell, rounds) and cell not in failed]
            for cell, record in supervisor.run(wanted):
                if record["status"] != "ok":
                    failed.add(cell)
                results.add(cell, record)
                results.save(options.json)
                outcome = record.get("detail") or figure(results.records[cell])
                print(f"{time.monotonic() - start:5.0f} s  {' '.join(cell):42} {outcome}", flush=True)
    if missing := sum(not results.is_measured(cell) for cell in cells):
        print(f"{missing} cells have no figure; --resume tries them again")
    return results
