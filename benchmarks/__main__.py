"""Times this library beside other engines. The machine should be idle.

`setup` only installs the engines and converts the models. `run` prints tables, and `figures` writes those that the docs
hold. Both go on from what has been measured of this commit on this processor.
"""

import argparse
import hashlib
import sys
import tempfile
from pathlib import Path

import transformers
from platformdirs import user_cache_path

from . import report
from .cases import SUMMARY, TABLES
from .inputs import read_words
from .measure import Bench, Results
from .workspace import REPOSITORY, Workspace

VERSIONS = "versions"


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("command", choices=["setup", "run", "figures"])
    parser.add_argument("tables", nargs="*", help=f"by default those in the docs; any of {', '.join(TABLES)}")
    parser.add_argument("--models", nargs="+", metavar="TEXT", help="only the models whose names contain one of these")
    parser.add_argument("--text", type=Path, help="the prose to run on (default: Python's language reference)")
    parser.add_argument("--dir", type=Path, default=user_cache_path("fused-inference") / "peers", help="for engines")
    parser.add_argument("--again", action="store_true", help="with run: ignore earlier results, and store none")
    args = parser.parse_args(argv)
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}; there are {', '.join(TABLES)}")
    if args.command == "figures" and (args.tables or args.models or args.again):
        parser.error("figures writes every table, so that all are of one commit")
    if args.text and not args.text.is_file():
        parser.error(f"there is no file {args.text}")
    return args


def main(argv: list[str] | None = None) -> int:
    args, commit = _parse(argv), report.commit()
    if args.command == "figures" and commit is None:
        raise SystemExit("Commit the changes first: every figure names its commit")
    transformers.logging.set_verbosity_error()
    tables = {
        name: [case for case in TABLES[name] if any(part in case.model.label for part in args.models or [""])]
        for name in args.tables or [name for name in TABLES if name in report.block_names()]
    }
    if not (cases := [case for table in tables.values() for case in table]):
        raise SystemExit(f"No model in these tables is named {' or '.join(args.models)}")
    words, conditions = read_words(args.text), f"{report.machine()}, commit {commit or 'with changes'}"
    with Bench(Workspace(args.dir), words) as bench:
        if args.command == "setup":
            for case in cases:
                bench.prepare(case)
            return 0
        digest = hashlib.sha256(repr((conditions, words)).encode()).hexdigest()[:12]
        is_stored = commit and not args.again
        folder = REPOSITORY / "build" / "figures" / digest
        results = Results(folder if is_stored else Path(bench.enter_context(tempfile.TemporaryDirectory())))
        succeeded = bench.run(cases, results)
        texts = {
            name: f"*{conditions}*\n\n{(report.summary if name == SUMMARY else report.table)(table, results)}"
            for name, table in tables.items()
            if table
        }
        text_name = args.text.name if args.text else "Python's language reference"
        texts[VERSIONS] = f"The engines are {report.versions(cases, results)}. The text is {text_name}."
    for name, text in texts.items():
        if args.command == "run":
            print(f"## {name}\n\n{text}\n")
        elif succeeded:
            report.write(name, text)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
