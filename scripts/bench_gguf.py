"""Times us and llama.cpp on the same GGUF files, for docs/quantized-files.md.

    python -m scripts.bench_gguf LLAMA_CPP_BIN FILE ...

The folder holds llama-batched-bench, built for this processor. The two engines take turns, and each figure is the
median of the rounds.
"""

import argparse
import sys
from pathlib import Path

from inference import from_pretrained, terminal
from inference.bench import speed

from .bench_shapes import COLUMNS, WORKS, Work, compare, our_rates

CHOICES = WORKS | {"start": Work(1, 8, 48, 3, (None, "Decode after 8"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--works", nargs="+", default=["short", "start"], choices=CHOICES)
    args, rows = parser.parse_args(), []
    for file in args.files:
        engine = from_pretrained(file, **speed.TIMING_CONFIG)
        our_rates(engine, WORKS["short"])
        for work in args.works:
            results = [{"file": file.stem} | row for row in compare(engine, args.binaries, file, CHOICES[work])]
            print(*results, sep="\n", file=sys.stderr)
            rows += results
        del engine
    print(terminal.markdown({"file": ("File", "")} | COLUMNS, rows))


if __name__ == "__main__":
    main()
