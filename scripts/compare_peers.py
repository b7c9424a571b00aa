"""Compare speed and error with llama.cpp, OpenVINO, ONNX Runtime, CTranslate2, transformers and torch.compile."""

import argparse
import os
import signal
import sys
from dataclasses import fields
from pathlib import Path

from peers.catalog import ENGINES, FORMATS, MODELS
from peers.install import setup
from peers.results import Results
from peers.run import Options, run
from peers.tables import markdown, stock_table
from peers.workspace import Workspace
from platformdirs import user_cache_path


def parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    home = user_cache_path("fused-inference") / "peers"
    shared.add_argument("--dir", type=Path, default=home, help="holds the peers and their models (%(default)s)")
    shared.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    shared.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))

    main = argparse.ArgumentParser(description=__doc__)
    commands = main.add_subparsers(dest="command", required=True)
    commands.add_parser("setup", parents=[shared], help="install the peers and convert the models (needs CMake)")

    add = commands.add_parser("run", parents=[shared], help="measure; the machine should be idle").add_argument
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--json", type=Path, default=Path("peers.json"), help="rewritten after every cell (%(default)s)")
    add("--text", type=Path, help="4,096 tokens or more, as plain text or .jsonl (default: Python's own reference)")
    add("--audio", type=Path, nargs="+", help="for Whisper (default: espeak-ng reads the text)")
    add("--images", type=Path, nargs="+", help="for ViT (default: parts of scikit-learn's two photographs)")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    add("--threads", type=int, default=cores, help="for every engine (%(default)s)")
    add("--minutes", type=float, default=Options.minutes, help="the budget of the whole run (%(default)s)")
    add("--patience", type=float, default=Options.patience, help="multiplies each cell's time box")
    add("--rounds", type=int, default=Options.rounds, help="times each cell this often (%(default)s)")
    add("--resume", action="store_true", help="keep the figures in --json, and measure only the missing ones")

    add = commands.add_parser("report", help="print the results as Markdown").add_argument
    add("file", type=Path)
    add("--chart", type=Path, metavar="PNG", help="also draw the speeds (needs matplotlib)")
    add("--tradeoff", type=Path, metavar="PNG", help="also draw speed against error")
    add("--stock", action="store_true", help="print only our speed over stock transformers'")
    return main


def main() -> None:
    args = parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that no worker is left running
    if args.command == "setup":
        setup(Workspace(args.dir.resolve()), args.models, args.engines)
    elif args.command == "run":
        run(Workspace(args.dir.resolve()), Options(**{item.name: getattr(args, item.name) for item in fields(Options)}))
    else:
        results = Results.load(args.file)
        print((stock_table if args.stock else markdown)(results))
        if args.chart or args.tradeoff:
            from peers import chart

            for draw, path in (chart.draw, args.chart), (chart.draw_tradeoff, args.tradeoff):
                if path:
                    draw(results, path)


if __name__ == "__main__":
    main()
