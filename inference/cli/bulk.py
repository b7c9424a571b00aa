"""What `embed`, `transcribe` and `generate --input` share: their files, their messages and their exit status."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from .. import __version__
from ..bulk.job import DONE, Input, Job, Task
from ..bulk.journal import FAILED
from ..config import InferenceConfig
from ..records import MissingColumn, Records, WrongEncoding, format_of

if TYPE_CHECKING:
    from ..hf.checkpoint import Checkpoint

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
_MODEL_SUFFIXES = (".safetensors", ".bin", ".gguf", ".json", ".jinja", ".model")
_NOT_IN_RESULTS = ("input", "output", "files", "encoding", "threads", "config", "model")
"""Options that may change before a run is resumed, or that are compared in another form."""


def read_input(args: Namespace) -> Input:
    if args.input.exists() and not args.input.is_file():
        raise ValueError(f"--input must be a regular file, since it is read twice, and {args.input} is not")
    records = Records(args.input, format_of(args.input), args.column, args.encoding)
    return Input(str(args.input), records, is_csv=records.format == "csv")


def open_job(source: Input, output: Path, config: InferenceConfig, suffixes: Collection[str] = TABLE_SUFFIXES) -> Job:
    if config.mp_size > 1:
        raise ValueError("Files are processed by one process, with no launcher: split the file to use several")
    if output.suffix.lower() not in suffixes:
        raise ValueError(f"The name of --output must end in one of {', '.join(filter(None, suffixes))}")
    try:
        return Job(source, output)
    except WrongEncoding as error:
        raise ValueError(f"{error}, or name its encoding, as with --encoding cp1252 or --encoding utf-16") from None
    except MissingColumn as error:
        raise ValueError(f"{error}. --column names another column") from None


def run(args: Namespace, job: Job, task: Task, checkpoint: "Checkpoint", config: InferenceConfig, **more: Any) -> int:
    """Run the job, and return the exit status. `more` holds what the results depend on besides the options."""
    options = {name: value for name, value in vars(args).items() if name not in _NOT_IN_RESULTS} | more
    settings: dict[str, Any] = {
        f"--{name.replace('_', '-')}".replace("--command", "command"): repr(options[name]) for name in options
    }
    settings |= {
        "input": args.input and args.input.name,
        "model": [_model_digest(name, args) for name in (args.model, checkpoint.name)],
        "config": repr(config),
        "release": __version__,
    }
    start = time.monotonic()
    statuses = job.run(task, settings, report)
    notes = "".join(f", {count:,} {status}" for status, count in sorted(statuses.items()) if status != DONE)
    report(f"Wrote {args.output} in {time.monotonic() - start:.1f} s: {job.rows:,} row{'s' * (job.rows > 1)}{notes}")
    return int(FAILED in statuses)


def report(message: str) -> None:
    print(f"fused-inference: {message}", file=sys.stderr)


def _model_digest(name: str, args: Namespace) -> str:
    """Return a digest of the names, sizes and times of a model's files, or for a hub model its commit."""
    from ..hf.loading.location import Location

    if not os.path.exists(name):
        found = Location(name).find(args.gguf_file or "config.json") or Location(name).find("adapter_config.json")
        return f"{name} {found and found.parent.name}"
    root, own = Path(name).resolve(), [path.resolve() for path in (args.input, args.output) if path]
    paths = [root] if root.is_file() else sorted([*root.glob("*"), *root.glob("*/*")])
    files = [path for path in paths if path.suffix in _MODEL_SUFFIXES and path.is_file() and path not in own]
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return xxhash.xxh3_64_hexdigest(ascii(states).encode())
